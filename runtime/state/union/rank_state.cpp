#include "runtime/state/union/rank_state.h"

#include <unordered_map>

#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/limits.h"
#include "shard/packed_value.h"
#include "shard/sharding_table.h"
#include "shard/tree.h"
#include "shard/tree_codec.h"

namespace shardwright {
namespace {

// The way to a node. Only a message needs its name, which takes longer to make than all else here.
struct Trail {
  const Trail* parent = nullptr;
  const Value* key = nullptr;

  std::string name() const { return parent != nullptr ? child_name(parent->name(), *key) : ""; }
};

void flatten(const Trail& trail, Value& node, int rank, int world_size, bool packs, int depth) {
  if (depth > limits::kNesting) {
    fail<UsageError>("the state is nested over {} levels deep", limits::kNesting);
  }
  if (const PackedPtr packed = packed_in(node)) {
    if (!packs) node = packed->unpacked();
    return;
  }
  if (auto packed = packs ? pack_if_large(node) : std::nullopt) {
    node = *std::move(packed);
    return;
  }
  if (const auto* object = node.get_if<std::shared_ptr<Stateful>>()) {
    if (!*object) fail<UsageError>("{} is a null pointer", quote(trail.name()));
    node = (*object)->state_dict();
  } else if (auto* own = node.get_if<PerRank>()) {
    Dict by_rank;
    by_rank.set_kind(Dict::Kind::per_rank);
    // Ranks at one position use one key, and so their values are compared as any replicas are.
    const PerRankOptions& along = own->options();
    by_rank.attributes()["world_size"] = along.positions > 0 ? along.positions : world_size;
    if (along.positions > 0) by_rank.attributes()[kAlongMeshAttribute] = true;
    by_rank[along.positions > 0 ? along.position : rank] = std::move(own->value());
    node = std::move(by_rank);
  } else if (node.is<StoredTensor>()) {
    fail<UsageError>("{} has not been read, so it cannot be saved", quote(trail.name()));
  } else if (const auto* sharded = node.get_if<ShardedTensor>();
             sharded != nullptr && sharded->rank() != rank) {
    fail<UsageError>("{} was made for rank {}, but this is rank {} of the group",
                     quote(trail.name()), sharded->rank(), rank);
  }
  if (is_tensor(node)) return;
  for_each_child(node, [&](const Value& key, Value& child) {
    if (!key.is<std::string>() && contains_tensor(key))
      fail<UsageError>("a key of {} holds a tensor, which would have no name", quote(trail.name()));
    // The union merges the groups of pipeline stages' optimizers, and so must see into them.
    const auto* text = key.get_if<std::string>();
    const bool is_groups = text != nullptr && *text == "param_groups";
    flatten({&trail, &key}, child, rank, world_size, packs && !is_groups, depth + 1);
  });
}

Sharding held_by(const Value& tensor, int rank) {
  if (tensor.is<StoredTensor>()) return note_of(tensor).sharding;
  const auto* sharded = tensor.get_if<ShardedTensor>();
  if (sharded == nullptr) return {Mesh({}, {rank}), {}};
  if (sharded->sharding().is_regular()) return sharded->sharding();
  std::vector<RankBox> own;
  for (const LocalShard& shard : sharded->local_shards()) own.push_back({rank, shard.box});
  return Sharding(std::move(own));
}

}  // namespace

const TensorNote& note_of(const Value& tensor) {
  return static_cast<const TensorNote&>(*tensor.as<StoredTensor>().entry());
}

Value flatten_state(Value state, int rank, int world_size, bool packs) {
  flatten({}, state, rank, world_size, packs, 0);
  return state;
}

const Value* child_of(const Value* node, const Value& key) {
  if (node == nullptr) return nullptr;
  if (const auto* dict = node->get_if<Dict>()) return dict->find(key);
  if (const auto* object = node->get_if<Object>()) return object->parts.find(key);
  const std::vector<Value>* items = node->get_if<List>();
  if (items == nullptr) items = node->get_if<Tuple>();
  const auto* position = key.get_if<std::int64_t>();
  return items != nullptr && position != nullptr && *position < std::ssize(*items)
             ? &(*items)[*position]
             : nullptr;
}

std::string encode_notes(const Value& tree, int rank) {
  ShardingTable shardings;
  BinaryWriter notes;
  BinaryWriter structure;
  std::unordered_map<std::string, std::size_t> numbers;
  const auto number_tensor = [&](const Value& tensor) {
    const auto known = numbers.emplace(tie_key(tensor), numbers.size());
    if (known.second) {
      notes.fixed(dtype_of(tensor));
      notes.shape(shape_of(tensor));
      notes.fixed(role_of(tensor));
      notes.number(shardings.add(held_by(tensor, rank)));
      notes.fixed(tensor.is<StoredTensor>() && note_of(tensor).has_replicas);
    }
    return known.first->second;
  };
  encode_tree(tree, number_tensor, structure);
  BinaryWriter out;
  shardings.encode(out);
  out.text(notes.bytes());
  return out.take() + structure.bytes();
}

Value decode_notes(std::string_view encoded) {
  BinaryReader in(encoded);
  const std::vector<Sharding> shardings = ShardingTable::decode(in);
  std::vector<Value> tensors;
  for (BinaryReader notes(in.text()); !notes.done();) {
    const auto dtype = notes.fixed<DType>();
    Shape shape = notes.shape();
    const auto role = notes.fixed<Role>();
    const auto note = std::make_shared<TensorNote>(dtype, std::move(shape), role,
                                                   shardings[notes.index(shardings.size())]);
    note->has_replicas = notes.fixed<bool>();
    tensors.emplace_back(StoredTensor(note));
  }
  return decode_tree(in, tensors);
}

}  // namespace shardwright
