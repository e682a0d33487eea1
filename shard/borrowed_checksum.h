#pragma once

#include "shard/piece.h"

// A file without checksums may borrow those of a file that is meant to hold the same bytes. A wrong
// sum then shows that the two differ, but not that either is damaged.
namespace shardwright {

/// Only checksums by blocks use their salt, so in a whole one this salt can mean "borrowed".
inline constexpr std::uint64_t kBorrowedMark = 1;

/// The whole sum `lent`, for the same bytes at `offset` of another file.
inline Checksum borrow_checksum(const Checksum& lent, std::int64_t offset) {
  return {.kind = Checksum::Kind::whole,
          .expected = lent.expected,
          .begin = offset,
          .end = offset + lent.end - lent.begin,
          .salt = kBorrowedMark};
}

inline bool is_borrowed(const Checksum& checksum) {
  return checksum.kind == Checksum::Kind::whole && checksum.salt == kBorrowedMark;
}

}  // namespace shardwright
