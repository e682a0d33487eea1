#pragma once

#include <memory>

#include "shard/piece.h"

namespace shardwright {

/// One pass over a deflate, zlib or zstd stream. Faults are Malformed.
class Decompressor {
 public:
  virtual ~Decompressor() = default;
  /// Moves the fronts of both spans past what it has used. Returns whether the stream may end here.
  virtual bool advance(std::span<const std::byte>& in, std::span<std::byte>& out) = 0;
  virtual std::int64_t memory() const = 0;
};

std::unique_ptr<Decompressor> make_decompressor(Encoding::Step step);

}  // namespace shardwright
