#pragma once

#include <string>

#include "shard/entry.h"

namespace shardwright::test {

/// The row-major stored bytes of a box, fetched one element at a time without the planner or the
/// engine. Applies no conversion and checks no checksum.
std::string naive_read(const Entry& entry, const Box& box);
inline std::string naive_read(const Entry& entry) {
  return naive_read(entry, Box::whole(entry.shape));
}

}  // namespace shardwright::test
