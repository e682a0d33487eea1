#pragma once

#include <optional>
#include <string>

#include <shardwright/value.h>

namespace shardwright {

/// A name, from `dict` on, that paths through two of its keys both spell, if one of them ends in a
/// tensor or a plain value. The keys 1 and "1" give one, and so do "a.b" and an "a" that has a "b".
/// Such values cannot be told apart by name.
std::optional<std::string> twin_name(const Dict& dict);

}  // namespace shardwright
