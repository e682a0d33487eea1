#pragma once

#include "formats/torch/container.h"
#include "shard/binary.h"
#include "shard/piece.h"

namespace shardwright::dcp {

/// A chunk of a tensor in a data file: a whole torch.save zip, which alone knows the strides.
class ChunkFrame final : public Frame {
 public:
  ChunkFrame(std::int64_t offset, std::int64_t size, DType dtype, Shape shape, bool is_zstd = false)
      : Frame(offset, size, std::move(shape), is_zstd), dtype_(dtype) {}

  StoredView resolve(const ByteSource& bytes, const SourceFile& file) const override;
  void encode(BinaryWriter& out) const override;
  /// As Format::decode_frame.
  static std::shared_ptr<const Frame> decode(BinaryReader& in);

 private:
  StoredView locate(const torch_save::Container& container) const;
  StoredView resolve_small(const ByteSource& bytes) const;

  DType dtype_;
};

}  // namespace shardwright::dcp
