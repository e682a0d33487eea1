#include "formats/common/ranks/replicas.h"

#include <algorithm>

#include "shard/strided_loop.h"

namespace shardwright {
namespace {

// A few stored bytes can be viewed as any number of elements. Beyond those that are really stored,
// only this many are compared one by one.
constexpr std::int64_t kMostRepeatedElements = 1 << 22;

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

// Whether the `span` bytes from the first element to the last are equal, gaps and all.
bool have_equal_spans(PieceReader& reader, const Piece& a, const Piece& b, std::int64_t span) {
  const Checksum& x = a.source.checksum;
  const Checksum& y = b.source.checksum;
  if (x.kind == Checksum::Kind::whole && y.kind == x.kind && x.end - x.begin == y.end - y.begin &&
      a.offset - x.begin == b.offset - y.begin) {
    // The sums of a larger storage may differ outside the piece.
    if (x.expected == y.expected || span == x.end - x.begin) return x.expected == y.expected;
  }
  return reader.have_equal_bytes(a, b, span);
}

}  // namespace

bool are_replicas(PieceReader& reader, Piece a, Piece b) {
  reader.resolve_frame(a);
  reader.resolve_frame(b);
  if (a.conversion.stored() != b.conversion.stored() ||
      !std::ranges::equal(a.axes, b.axes, {}, &Axis::extent, &Axis::extent))
    return false;
  drop_broadcast_axes(a, b);
  const std::int64_t element = size_of(a.conversion.stored());
  const std::int64_t count = element_count(a.axes);
  const std::int64_t span = std::max(source_span(a.axes, element), source_span(b.axes, element));
  if (have_one_layout(a, b)) {
    if (have_equal_spans(reader, a, b, span)) return true;
    // Where the elements leave gaps, the difference may lie in those.
    if (span == count * element) return false;
  }
  return count - span / element <= kMostRepeatedElements && reader.digest(a) == reader.digest(b);
}

}  // namespace shardwright
