#include "shard/piece.h"

#include <algorithm>

#include "shard/dtype_traits.h"
#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {

bool Encoding::is_checked() const {
  return std::any_of(steps.begin(), steps.end(),
                     [](Step step) { return step == Step::zlib || step == Step::fletcher32; });
}

void Conversion::cast_to(DType dtype, CastLoss loss) {
  if (dtype == result()) return;
  if (count_ == dtypes_.size()) {
    fail<UsageError>("a tensor is cast more than {} times in a row", dtypes_.size() - 1);
  }
  // A cast that changes no value needs no check.
  losses_[count_] = cast_is_exact(result(), dtype) ? CastLoss::overflow : loss;
  dtypes_[count_++] = dtype;
}

bool Conversion::needs_checking() const {
  return std::any_of(losses_.begin() + 1, losses_.begin() + count_,
                     [](CastLoss loss) { return loss != CastLoss::overflow; });
}

void apply_layout(Piece& piece, const Shape& shape, const StoredView& view) {
  const Strides imagined = row_major_strides(shape, size_of(piece.conversion.stored()));
  // A piece never wraps around a dimension of that shape, so distances translate one by one.
  const auto translate = [&](std::int64_t distance) {
    std::int64_t real = 0;
    for (std::size_t d = 0; d < imagined.size(); ++d) {
      real += distance / imagined[d] * view.strides[d];
      distance %= imagined[d];
    }
    return real;
  };
  piece.offset = view.offset + translate(piece.offset);
  for (Axis& axis : piece.axes) axis.source_stride = translate(axis.source_stride);
}

void apply_frame(Piece& piece, const StoredView& resolved) {
  apply_layout(piece, piece.source.frame->shape, resolved);
  piece.conversion.ops = resolved.ops;
  piece.source.checksum = resolved.source.checksum;
  if (resolved.source.file) piece.source.file = resolved.source.file;
  piece.source.frame = nullptr;
}

}  // namespace shardwright
