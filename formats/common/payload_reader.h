#pragma once

#include <cstdint>
#include <vector>

#include "shard/layout.h"

namespace shardwright {

/// How a format learns about tensors' values while it opens a checkpoint, such as whether two ranks
/// saved the same ones. Formats never read payload themselves: the caller of open_checkpoint()
/// passes one of these in, and answers with the engine.
class PayloadReader {
 public:
  virtual ~PayloadReader() = default;

  /// The CRC-32 of each slot's row-major bytes, in its entry's dtype. The entries are views of
  /// files in the store that is being opened. Only the thread that opens the checkpoint calls this.
  virtual std::vector<std::uint32_t> digests(const std::vector<Slot>& slots) = 0;
  /// Where the tensor of a source that has a frame really lies.
  virtual StoredView resolve(const Source& framed) = 0;
};

}  // namespace shardwright
