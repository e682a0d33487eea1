#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shard/binary.h"

namespace shardwright {

/// A list of strings that holds each distinct one once. It is for lists with an item for each rank:
/// where the items are equal, or follow a short pattern, the encoding does not grow with their
/// number. As with codec.h, nothing that is stored may use it.
struct RepetitiveList {
  static RepetitiveList of(std::vector<std::string> items);
  std::vector<std::string> expand() &&;

  void encode(BinaryWriter& out) const;
  static RepetitiveList decode(BinaryReader& in);

  std::vector<std::string> distinct;
  /// For each item, its position in `distinct`.
  std::vector<std::uint32_t> numbers;
};

}  // namespace shardwright
