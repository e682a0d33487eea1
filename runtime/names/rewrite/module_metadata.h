#pragma once

#include <span>
#include <string_view>

#include <shardwright/value.h>

// A state dict's "_metadata" is keyed by the paths of modules, but rules rename only leaves. So
// where a module went has to be inferred from where its leaves went.
namespace shardwright {

/// Where one leaf of a state dict went. Each name is relative to its own state dict.
struct LeafMove {
  std::string_view from;
  std::string_view to;
  Dict* home = nullptr;  ///< The dict that holds it now; null if it was dropped.
};

/// Gives each entry of `metadata` to the dicts that now hold its module, under the module's new
/// path. A module goes where its leaves went, and one that has none follows its parent. `moves`
/// covers all the leaves, those that stayed too. Entries already in a home are kept.
void carry_metadata(const Dict& metadata, std::span<const LeafMove> moves);

}  // namespace shardwright
