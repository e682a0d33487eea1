#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <shardwright/value.h>

#include "shard/entry.h"
#include "shard/names.h"

// Walking a state tree, and naming its nodes.
namespace shardwright {

/// The name of a tensor that is the whole tree.
inline constexpr std::string_view kBareTensorName = "tensor";

/// The attribute in which a PyTorch state dict keeps facts about each of its modules, such as the
/// version, by the module's path. The root module's path is "".
inline constexpr const char* kMetadataAttribute = "_metadata";

/// The attribute of a saved PerRank whose values are by position along a mesh, and not by rank.
inline constexpr const char* kAlongMeshAttribute = "along_mesh";

/// The attribute of a saved optimizer without names whose positions cannot be paired by the order
/// of the saved model's keys. It has one of the two values below.
inline constexpr const char* kParameterOrderAttribute = "parameter_order";
inline constexpr const char* kGroupsInModelOrder = "groups_in_model_order";
inline constexpr const char* kUnknownOrder = "unknown";

/// Whether it is a Tensor, a ShardedTensor or a StoredTensor.
bool is_tensor(const Value& value);
/// The items of a list or tuple, or null for any other value.
const std::vector<Value>* sequence_in(const Value& value);
std::vector<Value>* sequence_in(Value& value);
/// The dict that holds a saved PerRank's values by rank, or null for any other value.
const Dict* as_per_rank(const Value& value);
/// Whether a dict has tensors under such names as a module gives them: "weight" or "fc.bias".
bool looks_like_module_state(const Dict& dict);

/// A key as part of a name: text as it is, anything else as Python prints it.
std::string key_name(const Value& key);
/// The name of what the node `parent` has under `key`.
std::string child_name(std::string_view parent, const Value& key);
/// A value much as Python prints it, with control characters escaped.
std::string repr(const Value& value);

/// Calls `visit(key, child)` for each child of a dict, list, tuple or object; positions are
/// integer keys. Other values have no children.
void for_each_child(const Value& node,
                    const std::function<void(const Value& key, const Value& child)>& visit);
void for_each_child(Value& node, const std::function<void(const Value& key, Value& child)>& visit);

/// Calls `visit(name, node)` for each node, parents first, and descends where it returns true. The
/// root's name is empty unless it is a tensor.
void walk(const Value& root, const std::function<bool(const std::string&, const Value&)>& visit);
void walk(Value& root, const std::function<bool(const std::string&, Value&)>& visit);

/// Whether `test` holds for `node` or for anything below it. Cheaper than walk(): it makes no
/// names.
bool any_node(const Value& node, bool (*test)(const Value&));
inline bool contains_tensor(const Value& node) { return any_node(node, is_tensor); }

/// A name, from `dict` on, that paths through two of its keys both spell, if one of them ends in a
/// tensor or a plain value. The keys 1 and "1" give one, and so do "a.b" and an "a" that has a "b".
/// Such values cannot be told apart by name.
std::optional<std::string> find_name_collision(const Dict& dict);

struct NamedEntry {
  std::string name;
  EntryPtr entry;
};

/// The StoredTensors of a tree, in tree order. Two may have the same name.
std::vector<NamedEntry> stored_tensors(const Value& root);

}  // namespace shardwright
