#pragma once

#include <functional>
#include <string>
#include <vector>

#include <shardwright/value.h>

#include "shard/entry.h"

namespace shardwright {

/// The name of a tensor that is the whole tree.
inline constexpr std::string_view kBareTensorName = "tensor";

bool is_tensor(const Value& value);
/// A key as part of a name: text as it is, anything else as Python prints it.
std::string key_name(const Value& key);
/// "a" and "b" give "a.b"; an empty prefix gives "b".
std::string join_name(std::string_view prefix, std::string_view rest);
/// The name of what the node `parent` has under `key`.
std::string child_name(std::string_view parent, const Value& key);
/// Whether `name` is `prefix` or lies below it, by whole components. All lie below "".
bool is_under(std::string_view name, std::string_view prefix);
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

bool contains_tensor(const Value& node);

struct NamedEntry {
  std::string name;
  EntryPtr entry;
};

/// The StoredTensors of a tree, in tree order. Two may have the same name.
std::vector<NamedEntry> stored_tensors(const Value& root);

}  // namespace shardwright
