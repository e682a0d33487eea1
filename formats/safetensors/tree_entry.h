#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shard/byte_chain.h"
#include "shard/catalog.h"
#include "shard/tree.h"

// safetensors holds flat names only. One entry of `__metadata__` keeps the rest of a state tree.
namespace shardwright::safetensors {

inline constexpr std::string_view kTreeKey = "shardwright.tree";

/// The entry's text, or nothing where the names say it all. No two tensors have the same name.
ByteChain encode_tree_entry(const Value& root, const std::string& path);

/// The tree that `text` describes, in which the tensor `names[i]` is `make_tensor(i, role)`. Gives
/// nothing if the entry is of a later version or was made for other names; throws if it is damaged.
std::optional<Value> decode_tree_entry(
    const std::string& text, const std::vector<std::string_view>& names,
    const std::function<EntryPtr(std::size_t, Role)>& make_tensor, const std::string& path,
    decltype(Catalog::former_ties)& former_ties);

}  // namespace shardwright::safetensors
