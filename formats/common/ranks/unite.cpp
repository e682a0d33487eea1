#include "formats/common/ranks/unite.h"

#include <algorithm>
#include <map>

#include "formats/common/ranks/rank_part.h"
#include "formats/common/ranks/replicas.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// What one rank has at the place in the tree that is being united.
struct Held {
  std::size_t rank;
  const Value* value;
};
using Holders = std::vector<Held>;

// Returns the keys, and appends the values.
std::vector<Value> children_of(const Value& node, std::vector<const Value*>& values) {
  std::vector<Value> keys;
  for_each_child(node, [&](const Value& key, const Value& child) {
    keys.push_back(key);
    values.push_back(&child);
  });
  return keys;
}

// Whether two values are containers of one kind, with the same keys in the same order.
bool are_alike(const Value& a, const Value& b, std::vector<const Value*>& of_a,
               std::vector<const Value*>& of_b) {
  if (a.variant().index() != b.variant().index()) return false;
  if (const auto* object = a.get_if<Object>()) {
    const auto& other = b.as<Object>();
    if (object->kind != other.kind || object->module != other.module ||
        object->name != other.name) {
      return false;
    }
  } else if (!a.is<Dict>() && !a.is<List>() && !a.is<Tuple>()) {
    return false;
  }
  return children_of(a, of_a) == children_of(b, of_b);
}

bool are_alike(const Value& a, const Value& b) {
  std::vector<const Value*> children;
  return are_alike(a, b, children, children);
}

Destination nowhere(const Shape& shape) { return {.strides = Strides(shape.size(), 0)}; }

// Walks the ranks' trees together. At each place the first of these that fits applies: dicts are
// merged by key, RankParts are joined, other containers with parts inside are entered, equal values
// are taken once, and anything else is kept for each rank.
class RankUniter {
 public:
  RankUniter(const OpenContext& context, std::size_t ranks, const std::string& origin,
             const std::set<std::string>& apart)
      : replicas_(context), ranks_(ranks), origin_(origin), apart_(apart) {}

  Value unite(const std::string& name, const Holders& holders) {
    const Value& first = *holders[0].value;
    const auto below = apart_.lower_bound(join_name(name, ""));
    const bool has_parts_apart = below != apart_.end() && is_under(*below, name);
    if (apart_.contains(name) &&
        all(holders, [](const Value& value) { return rank_parts(value).empty(); }))
      return keep_apart(holders, [](const Held& held) { return *held.value; });
    if (all(holders, [](const Value& value) { return value.is<Dict>(); })) {
      std::vector<std::pair<std::size_t, const Dict*>> dicts;
      for (const Held& held : holders) dicts.emplace_back(held.rank, &held.value->as<Dict>());
      return unite_dicts(name, dicts);
    }
    if (all(holders, [](const Value& value) { return as_rank_part(value) != nullptr; })) {
      return unite_parts(name, holders);
    }
    if (!all(holders, [](const Value& value) { return rank_parts(value).empty(); }) ||
        (has_parts_apart &&
         all(holders, [&](const Value& value) { return are_alike(first, value); }))) {
      return unite_children(name, holders);
    }
    if (all(holders, [&](const Value& value) { return are_same(first, value); })) return first;
    return keep_apart(holders, [](const Held& held) { return *held.value; });
  }

 private:
  template <class Test>
  static bool all(const Holders& holders, const Test& test) {
    return std::ranges::all_of(holders, [&](const Held& held) { return test(*held.value); });
  }

  [[noreturn]] void fail_unlike(const std::string& name, const Held& a, const Held& b) const {
    const auto form = [](const Value& value) {
      if (!is_tensor(value)) return fmt::format("a {}", value.type_name());
      return fmt::format("a {}{}", as_rank_part(value) != nullptr ? "sharded " : "", repr(value));
    };
    fail<FormatError>(
        "{}: the files do not belong together: {} is {} on rank {}, but {} on rank {}",
        printable(origin_), quote(name), form(*a.value), a.rank, form(*b.value), b.rank);
  }

  template <class Own>
  Value keep_apart(const Holders& holders, const Own& own) const {
    Dict by_rank;
    by_rank.set_kind(Dict::Kind::per_rank);
    by_rank.attributes()["world_size"] = ranks_;
    for (const Held& held : holders) by_rank[held.rank] = own(held);
    return by_rank;
  }

  Dict unite_dicts(const std::string& name,
                   const std::vector<std::pair<std::size_t, const Dict*>>& dicts) {
    Dict united;
    united.set_kind(dicts[0].second->kind());
    std::vector<Holders> by_position;
    std::vector<std::pair<std::size_t, const Dict*>> attributes;
    for (const auto& [rank, dict] : dicts) {
      for (const DictItem& item : *dict) {
        Value& position = united[item.key];
        if (position.is<None>()) {
          position = by_position.size();
          by_position.emplace_back();
        }
        by_position[position.as<std::int64_t>()].push_back({rank, &item.value});
      }
      if (!dict->attributes().empty()) attributes.emplace_back(rank, &dict->attributes());
    }
    for (DictItem& item : united) {
      item.value = unite(child_name(name, item.key), by_position[item.value.as<std::int64_t>()]);
    }
    if (!attributes.empty()) united.attributes() = unite_dicts(name, attributes);
    return united;
  }

  // For lists, tuples and objects with shards inside.
  Value unite_children(const std::string& name, const Holders& holders) {
    std::vector<Holders> by_position;
    for (const Held& held : holders) {
      std::vector<const Value*> of_first;
      std::vector<const Value*> own;
      if (!are_alike(*holders[0].value, *held.value, of_first, own)) {
        fail_unlike(name, holders[0], &held == holders.data() ? unlike_first(holders) : held);
      }
      by_position.resize(own.size());
      for (std::size_t i = 0; i < own.size(); ++i) by_position[i].push_back({held.rank, own[i]});
    }
    Value united = *holders[0].value;
    auto next = by_position.begin();
    for_each_child(united, [&](const Value& key, Value& child) {
      child = unite(child_name(name, key), *next++);
    });
    return united;
  }

  static const Held& unlike_first(const Holders& holders) {
    return *std::ranges::find_if(holders, [&](const Held& held) {
      return rank_parts(*held.value).empty() != rank_parts(*holders[0].value).empty() ||
             held.value->variant().index() != holders[0].value->variant().index();
    });
  }

  bool are_same(const Value& a, const Value& b) {
    if (&a == &b) return true;
    if (is_tensor(a) && is_tensor(b)) {
      return are_same(*a.as<StoredTensor>().entry(), *b.as<StoredTensor>().entry());
    }
    if (!contains_tensor(a)) return a == b;
    std::vector<const Value*> of_a;
    std::vector<const Value*> of_b;
    return are_alike(a, b, of_a, of_b) &&
           std::ranges::equal(of_a, of_b, [&](auto* x, auto* y) { return are_same(*x, *y); });
  }

  bool are_same(const Entry& a, const Entry& b) {
    if (a.dtype != b.dtype || a.shape != b.shape) return false;
    if (!a.defect().empty() || !b.defect().empty()) return a.defect().empty() == b.defect().empty();
    if (numel(a.shape) == 0) return true;
    std::vector<Piece> pieces;
    for (const Entry* entry : {&a, &b})
      entry->append_pieces(Box::whole(a.shape), nowhere(a.shape), pieces);
    return pieces.size() == 2 && replicas_.are_equal(pieces[0], pieces[1]);
  }

  bool are_same(const Chunk& a, const Chunk& b, DType dtype) {
    std::vector<Piece> pieces;
    for (const Chunk* chunk : {&a, &b})
      append_overlap(*chunk, dtype, a.box, nowhere(a.box.shape), pieces);
    return replicas_.are_equal(pieces[0], pieces[1]);
  }

  Value unite_parts(const std::string& name, const Holders& holders) {
    const RankPart& first = *as_rank_part(*holders[0].value);
    const auto refuse = [&](std::string defect) {
      return StoredTensor(make_defective_entry(first.dtype, first.shape, std::move(defect)));
    };
    const bool are_whole =
        all(holders, [](const Value& own) { return as_rank_part(own)->is_whole(); });
    const auto apart = [&] {
      return keep_apart(holders, [&](const Held& held) { return unite_parts(name, {held}); });
    };
    struct Place {
      std::size_t rank;
      std::size_t chunk;
    };
    std::map<std::pair<Shape, Shape>, Place> places;
    std::vector<Chunk> chunks;
    for (const Held& held : holders) {
      const RankPart& part = *as_rank_part(*held.value);
      if (part.dtype != first.dtype || part.shape != first.shape) {
        if (are_whole) return apart();
        fail_unlike(name, holders[0], held);
      }
      if (!part.refusal.empty()) return refuse(part.defect());
      for (const Chunk& chunk : part.chunks) {
        const auto [known, is_new] = places.try_emplace({chunk.box.offset, chunk.box.shape},
                                                        Place{held.rank, chunks.size()});
        if (is_new || known->second.rank == held.rank) {
          chunks.push_back(chunk);
        } else if (!are_same(chunks[known->second.chunk], chunk, part.dtype)) {
          if (are_whole) return apart();
          return refuse(fmt::format("{}: ranks {} and {} hold different values for {}",
                                    printable(origin_), known->second.rank, held.rank,
                                    to_string(chunk.box)));
        }
      }
    }
    return StoredTensor(entry_for(first, std::move(chunks)));
  }

  // Tensors whose chunks are all the same bytes are tied.
  EntryPtr entry_for(const RankPart& part, std::vector<Chunk> chunks) {
    BinaryWriter identity;
    identity.fixed(part.dtype);
    identity.shape(part.shape);
    for (const auto& [box, view] : chunks) {
      identity.fixed(view.source.file.get());
      identity.fixed(view.source.frame.get());
      identity.integer(view.offset);
      identity.fixed(view.ops);
      for (const Shape* numbers : {&box.offset, &box.shape, &view.strides})
        identity.shape(*numbers);
    }
    EntryPtr alone;
    EntryPtr& entry = chunks.empty() ? alone : tied_[identity.take()];
    if (!entry)
      entry = make_chunked_entry(part.dtype, part.shape, std::move(chunks), origin_, part.role);
    return entry;
  }

  ReplicaComparer replicas_;
  std::size_t ranks_;
  const std::string& origin_;
  const std::set<std::string>& apart_;
  std::map<std::string, EntryPtr> tied_;
};

}  // namespace

Value unite_ranks(const OpenContext& context, std::span<const Value> roots,
                  const std::string& origin, const std::set<std::string>& apart) {
  Holders holders;
  for (const Value& root : roots) holders.push_back({holders.size(), &root});
  return RankUniter(context, roots.size(), origin, apart).unite("", holders);
}

bool is_of_every_rank(const Value& node, std::int64_t ranks) {
  const auto* dict = node.get_if<Dict>();
  if (dict == nullptr || dict->kind() != Dict::Kind::per_rank || std::ssize(*dict) != ranks)
    return false;
  const Value* saved_by = dict->attributes().find("world_size");
  std::int64_t next = 0;
  return saved_by != nullptr && *saved_by == Value(ranks) &&
         std::all_of(dict->begin(), dict->end(),
                     [&](const DictItem& item) { return item.key == Value(next++); });
}

}  // namespace shardwright
