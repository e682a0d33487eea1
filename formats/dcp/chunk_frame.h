#pragma once

#include "shard/piece.h"

namespace shardwright::dcp {

/// A chunk of a tensor in a data file: a whole torch.save zip, which alone knows the strides.
class ChunkFrame final : public Frame {
 public:
  ChunkFrame(std::int64_t offset, std::int64_t size, DType dtype, Shape shape)
      : Frame(offset, size, std::move(shape)), dtype_(dtype) {}

  StoredView resolve(const ByteSource& bytes, const SourceFile& file) const override;

 private:
  DType dtype_;
};

}  // namespace shardwright::dcp
