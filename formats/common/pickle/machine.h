#pragma once

#include <string_view>

#include "formats/common/malformed.h"
#include "formats/common/pickle/graph.h"

namespace shardwright::pickle {

/// The longest pickle. At this size a graph's tables still fit their 32-bit offsets.
inline constexpr std::int64_t kMaxSize = 512 << 20;

/// The bytes ended before the pickle did.
class Incomplete : public Malformed {
 public:
  explicit Incomplete(std::uint64_t needed)
      : Malformed("truncated or corrupt: a pickle ends too early"), needed(needed) {}
  /// The pickle is at least this long.
  std::uint64_t needed;
};

/// Gives the value that a persistent id stands for, or kAbsent to keep it as a `persistent` value.
using PersistentLoad = Ref (*)(const Graph& graph, Ref id);

/// Throws Malformed if a pickle of this size is past the limit.
void require_size(std::uint64_t size);

/// Records what the pickle at the start of `bytes` would build, under any protocol. Imports and
/// calls nothing. Time and memory are linear in its length. Throws Malformed.
Graph parse(std::string_view bytes, PersistentLoad persistent_load = nullptr);

}  // namespace shardwright::pickle
