#include "formats/common/ranks/replicas.h"

#include <algorithm>

#include "shard/geometry.h"
#include "shard/relay.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

// A few stored bytes can be viewed as any number of elements. Beyond those that are really stored,
// only this many are compared one by one.
constexpr std::int64_t kMostRepeatedElements = 1 << 22;
constexpr std::int64_t kFirstElements = 1 << 14;

bool have_one_layout(const Piece& a, const Piece& b) {
  return a.conversion.ops == b.conversion.ops &&
         std::ranges::equal(a.axes, b.axes, {}, &Axis::source_stride, &Axis::source_stride);
}

// An axis along which both pieces repeat themselves cannot tell them apart.
void drop_broadcast_axes(Piece& a, Piece& b) {
  for (auto i = std::ssize(a.axes); i-- > 0;) {
    if (a.axes[i].source_stride != 0 || b.axes[i].source_stride != 0) continue;
    a.axes.erase(a.axes.begin() + i);
    b.axes.erase(b.axes.begin() + i);
  }
}

// Nothing unless the checksums that the files store settle it. Both pieces have one layout.
std::optional<bool> equal_by_stored_checksums(const Piece& a, const Piece& b, bool is_dense) {
  const Checksum& x = a.source.checksum;
  const Checksum& y = b.source.checksum;
  if (x.kind != Checksum::Kind::whole || y.kind != x.kind || x.end - x.begin != y.end - y.begin ||
      a.offset - x.begin != b.offset - y.begin)
    return std::nullopt;
  if (x.expected == y.expected) return true;
  // The difference may lie outside the piece, unless the piece is all that the sum covers.
  const std::int64_t size = stored_bytes(a);
  return is_dense && size == x.end - x.begin ? std::optional(false) : std::nullopt;
}

}  // namespace

std::optional<Piece> sole_piece(const Entry& entry, const Box& box) {
  if (box.empty() || !entry.defect().empty()) return std::nullopt;
  std::vector<Piece> pieces;
  entry.append_pieces(box, {.strides = Strides(box.shape.size(), 0)}, pieces);
  if (pieces.size() != 1 || !pieces[0].source.file) return std::nullopt;
  return std::move(pieces[0]);
}

bool is_row_major(const Piece& piece) {
  std::int64_t stride = size_of(piece.conversion.stored());
  for (auto axis = piece.axes.rbegin(); axis != piece.axes.rend(); ++axis) {
    if (axis->source_stride != stride) return false;
    stride *= axis->extent;
  }
  return true;
}

bool is_roundable(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 || dtype == DType::float32 ||
         dtype == DType::float64;
}

Slot slot_of(const Piece& piece, std::optional<DType> precision) {
  Shape shape;
  StoredView view{Source{.file = piece.source.file}, piece.offset, {}, piece.conversion.ops};
  for (const Axis& axis : piece.axes) {
    shape.push_back(axis.extent);
    view.strides.push_back(axis.source_stride);
  }
  const DType stored = piece.conversion.stored();
  return {make_cast_entry(make_entry(stored, shape, std::move(view)), precision.value_or(stored),
                          CastLoss::overflow),
          Box::whole(shape)};
}

bool ReplicaComparer::have_equal_digests(const Slot& a, const Slot& b) const {
  // Large tensors that differ mostly do so from their start, which spares reading the rest.
  if (numel(a.box.shape) > 16 * kFirstElements) {
    const Box start = boxes_of_range(a.box, 0, kFirstElements)[0];
    if (!have_equal_digests({a.entry, start}, {b.entry, start})) return false;
  }
  const std::vector<std::uint32_t> digests = payload_.digests({a, b});
  return digests[0] == digests[1];
}

bool ReplicaComparer::are_equal(Piece a, Piece b) const {
  for (Piece* piece : {&a, &b}) {
    if (piece->source.frame) apply_frame(*piece, payload_.resolve(piece->source));
  }
  if (a.conversion.stored() != b.conversion.stored() ||
      !std::ranges::equal(a.axes, b.axes, {}, &Axis::extent, &Axis::extent))
    return false;
  drop_broadcast_axes(a, b);
  const std::int64_t element = size_of(a.conversion.stored());
  const std::int64_t count = element_count(a.axes);
  const std::int64_t span = std::max(source_span(a.axes, element), source_span(b.axes, element));
  const bool is_laid_out_alike = have_one_layout(a, b);
  if (is_laid_out_alike) {
    if (const auto known = equal_by_stored_checksums(a, b, span == count * element)) return *known;
  }
  if (count - span / element > kMostRepeatedElements) {
    if (!is_laid_out_alike) return false;
    a.axes = b.axes = {Axis{span / element, element}};  // All that either of them views.
  }
  return have_equal_digests(slot_of(a), slot_of(b));
}

}  // namespace shardwright
