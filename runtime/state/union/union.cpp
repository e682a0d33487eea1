#include "runtime/state/union/union.h"

#include <algorithm>
#include <map>

#include "runtime/names/optimizer/optimizer.h"
#include "runtime/state/union/rank_state.h"
#include "shard/any_tensor.h"
#include "shard/balancer.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

struct Holding {
  int rank;
  const Value* value;
};
// In rank order.
using Holdings = std::vector<Holding>;

std::string brief(const Value& value) {
  constexpr std::size_t kLongest = 60;
  if (value.is<List>() || value.is<Tuple>()) {
    const std::size_t size = value.is<List>() ? value.as<List>().size() : value.as<Tuple>().size();
    return fmt::format("a {} of {}", value.type_name(), size);
  }
  const std::string text = is_tensor(value) || value.is<Dict>() ? form_of(value) : repr(value);
  return text.size() > kLongest ? form_of(value) : text;
}

[[noreturn]] void fail_differing(const std::string& name, const Holding& a, const Holding& b,
                                 bool is_along_mesh) {
  fail<MismatchError>("cannot save {}: it is {} on rank {} but {} on rank {}. {}", quote(name),
                      brief(*a.value), a.rank, brief(*b.value), b.rank,
                      is_along_mesh ? "Ranks at one position along a PerRank's mesh must hold "
                                      "equal values, so seed them alike"
                                    : "Mark state that belongs to one rank PerRank, and give each "
                                      "pipeline stage its own names");
}

bool same_form(const Value& a, const Value& b) {
  if (a.variant().index() != b.variant().index()) return false;
  if (is_tensor(a)) return dtype_of(a) == dtype_of(b) && shape_of(a) == shape_of(b);
  if (const auto* dict = a.get_if<Dict>()) {
    return (dict->kind() == Dict::Kind::per_rank) == (b.as<Dict>().kind() == Dict::Kind::per_rank);
  }
  if (const auto* list = a.get_if<List>()) return list->size() == b.as<List>().size();
  if (const auto* tuple = a.get_if<Tuple>()) return tuple->size() == b.as<Tuple>().size();
  if (const auto* object = a.get_if<Object>()) {
    return object->name == b.as<Object>().name && object->module == b.as<Object>().module;
  }
  return a == b;
}

// Each pipeline stage's optimizer lists its own parameters.
List unite_groups(const std::string& name, const Holdings& holdings) {
  List groups = holdings[0].value->as<List>();
  for (const Holding& holding : holdings) {
    if (*holding.value == *holdings[0].value) continue;
    if (const auto parameter = merge_groups(groups, holding.value->as<List>())) {
      fail<MismatchError>(
          "cannot save {}: rank {} has other hyperparameters for {} than an earlier rank",
          quote(name), holding.rank, quote(*parameter));
    }
  }
  return groups;
}

class Uniter {
 public:
  Uniter(int ranks, bool are_alike)
      : balancer_(ranks), all_(Mesh::line(ranks)), stands_for_all_(are_alike) {}

  Value unite(const std::string& name, const Holdings& holdings) {
    const Value& first = *holdings[0].value;
    if (std::ranges::all_of(holdings,
                            [](const Holding& own) { return are_named_groups(*own.value); }))
      return unite_groups(name, holdings);
    for (const Holding& other : holdings) {
      if (!same_form(first, *other.value)) fail_differing(name, holdings[0], other, is_along_mesh_);
    }
    if (is_tensor(first)) return unite_tensor(name, holdings);
    if (first.is<List>()) return unite_sequence<List>(name, holdings);
    if (first.is<Tuple>()) return unite_sequence<Tuple>(name, holdings);
    if (const auto* object = first.get_if<Object>()) {
      return Object{
          object->kind, object->module, object->name,
          unite_items(
              name, holdings, [](const Value& v) -> auto& { return v.as<Object>().parts; })};
    }
    if (!first.is<Dict>()) return first;
    const bool outer = stands_for_all_;
    stands_for_all_ = outer && first.as<Dict>().kind() != Dict::Kind::per_rank;
    const bool was_along_mesh = is_along_mesh_;
    is_along_mesh_ = was_along_mesh || first.as<Dict>().attributes().contains(kAlongMeshAttribute);
    Dict dict = unite_items(
        name, holdings, [](const Value& v) -> auto& { return v.as<Dict>(); });
    stands_for_all_ = outer;
    is_along_mesh_ = was_along_mesh;
    dict.set_kind(first.as<Dict>().kind());
    dict.attributes() = unite_items(
        name, holdings, [](const Value& v) -> auto& { return v.as<Dict>().attributes(); });
    return dict;
  }

 private:
  template <class Sequence>
  Sequence unite_sequence(const std::string& name, const Holdings& holdings) {
    Sequence united;
    for (std::size_t i = 0; i < holdings[0].value->as<Sequence>().size(); ++i) {
      Holdings items = holdings;
      for (Holding& item : items) item.value = &item.value->as<Sequence>()[i];
      united.push_back(unite(join_name(name, std::to_string(i)), items));
    }
    return united;
  }

  Dict unite_items(const std::string& name, const Holdings& holdings,
                   const std::function<const Dict&(const Value&)>& dict_of) {
    Dict united;  // At first, positions in `items`.
    std::vector<Holdings> items;
    for (const Holding& holding : holdings) {
      for (const DictItem& item : dict_of(*holding.value)) {
        Value& position = united[item.key];
        if (position.is<None>()) {
          position = items.size();
          items.emplace_back();
        }
        items[position.as<std::int64_t>()].push_back({holding.rank, &item.value});
      }
    }
    for (DictItem& item : united) {
      item.value = unite(child_name(name, item.key), items[item.value.as<std::int64_t>()]);
    }
    return united;
  }

  // Two names are tied only if they are on every rank that has either.
  Value unite_tensor(const std::string& name, const Holdings& holdings) {
    std::vector<const TensorNote*> notes;
    for (const Holding& holding : holdings) notes.push_back(&note_of(*holding.value));
    if (stands_for_all_) notes.push_back(nullptr);
    Value& united = tensors_[notes];
    if (!united.is<None>()) return united;

    const TensorNote& first = *notes[0];
    const auto note =
        std::make_shared<TensorNote>(first.dtype, first.shape, first.role, first.sharding);
    const bool is_one_mesh =
        first.sharding.is_regular() && first.sharding.mesh().ranks().size() == holdings.size() &&
        std::all_of(holdings.begin(), holdings.end(), [&](const Holding& holding) {
          return note_of(*holding.value).sharding == first.sharding &&
                 first.sharding.mesh().coordinate(holding.rank);
        });
    if (stands_for_all_ && first.sharding.mesh().shape().empty()) {
      note->has_replicas = true;
      note->sharding = Balancer::only(choose(*note, all_.ranks(), numel(note->shape)));
    } else if (stands_for_all_ || is_one_mesh) {
      keep_one_replica(*note);
    } else {
      list_distinct_boxes(name, holdings, *note);
    }
    return united = StoredTensor(note);
  }

  // A buffer's replicas may differ, and the lowest rank's are the ones to keep.
  int choose(const TensorNote& note, std::span<const int> ranks, std::int64_t elements) {
    if (note.role == Role::buffer) return *std::min_element(ranks.begin(), ranks.end());
    return ranks.size() == 1 ? ranks[0] : balancer_.pick(ranks, elements * size_of(note.dtype));
  }

  // Narrows the mesh to one place along each dimension that replicates.
  void keep_one_replica(TensorNote& note) {
    const Mesh mesh = note.sharding.mesh();
    const std::vector<Placement> placements = note.sharding.placements();
    const auto differ_only_in = [&]<class Kind>(Kind, int rank) {
      const Shape anchor = *mesh.coordinate(rank);
      Box part = Box::whole(mesh.shape());
      for (std::size_t d = 0; d < anchor.size(); ++d) {
        if (std::holds_alternative<Kind>(placements[d])) continue;
        part.offset[d] = anchor[d];
        part.shape[d] = 1;
      }
      std::vector<int> ranks;
      const Strides strides = row_major_strides(mesh.shape());
      for (std::int64_t i = 0; i < numel(part.shape); ++i) {
        ranks.push_back(mesh.ranks()[dot(boxes_of_range(part, i, i + 1)[0].offset, strides)]);
      }
      return Mesh(part.shape, std::move(ranks));
    };
    const Mesh replicas = differ_only_in(Replicate{}, mesh.ranks()[0]);
    note.has_replicas = replicas.ranks().size() > 1;
    if (!note.has_replicas) return;
    const int anchor = choose(note, replicas.ranks(), numel(note.shape));
    note.sharding = Sharding(differ_only_in(Shard{}, anchor), placements);
  }

  void list_distinct_boxes(const std::string& name, const Holdings& holdings, TensorNote& note) {
    std::map<std::pair<Shape, Shape>, std::vector<int>> holders;
    for (const Holding& holding : holdings) {
      for (const Box& box : note_of(*holding.value).sharding.boxes(note.shape, holding.rank)) {
        if (!box.empty()) holders[{box.offset, box.shape}].push_back(holding.rank);
      }
    }
    std::vector<RankBox> shards;
    std::vector<Box> boxes;
    for (const auto& [place, ranks] : holders) {
      boxes.push_back({place.first, place.second});
      shards.push_back({choose(note, ranks, numel(place.second)), boxes.back()});
      note.has_replicas = note.has_replicas || ranks.size() > 1;
    }
    if (const auto fault = find_coverage_fault(note.shape, boxes)) {
      fail<MismatchError>("cannot save {} of shape {}: {}", quote(name), to_string(note.shape),
                          *fault);
    }
    note.sharding =
        shards.size() == 1 ? Balancer::only(shards[0].rank) : Sharding(std::move(shards));
  }

  Balancer balancer_;
  Mesh all_;
  bool stands_for_all_;
  bool is_along_mesh_ = false;
  std::map<std::vector<const TensorNote*>, Value> tensors_;
};

}  // namespace

Value unite_states(const std::vector<Value>& states, bool are_alike) {
  Holdings roots;
  for (const Value& state : states) roots.push_back({static_cast<int>(roots.size()), &state});
  return Uniter(static_cast<int>(states.size()), are_alike).unite("", roots);
}

}  // namespace shardwright
