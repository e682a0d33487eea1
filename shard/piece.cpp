#include "shard/piece.h"

#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {

void Conversion::cast_to(DType dtype) {
  if (dtype == result()) return;
  if (count_ == dtypes_.size()) {
    fail<UsageError>("a tensor is cast more than {} times in a row", dtypes_.size() - 1);
  }
  dtypes_[count_++] = dtype;
}

void apply_frame(Piece& piece, const StoredView& resolved) {
  const Strides imagined =
      row_major_strides(piece.source.frame->shape, size_of(piece.conversion.stored()));
  // A piece never wraps around a dimension of its frame, so distances translate one by one.
  const auto translate = [&](std::int64_t distance) {
    std::int64_t real = 0;
    for (std::size_t d = 0; d < imagined.size(); ++d) {
      real += distance / imagined[d] * resolved.strides[d];
      distance %= imagined[d];
    }
    return real;
  };
  piece.offset = resolved.offset + translate(piece.offset);
  for (Axis& axis : piece.axes) axis.source_stride = translate(axis.source_stride);
  piece.conversion.ops = resolved.ops;
  piece.source.checksum = resolved.source.checksum;
  piece.source.frame = nullptr;
}

}  // namespace shardwright
