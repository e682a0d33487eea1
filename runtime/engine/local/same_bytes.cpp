// The quick ways to prove that two stored tensors are equal. They copy nothing.
#include <algorithm>
#include <cstring>

#include <shardwright/error.h>

#include "formats/store/mapped_read_guard.h"
#include "runtime/engine/local/engine.h"
#include "shard/borrowed_checksum.h"
#include "shard/geometry.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

// Whether equal bytes in the two sources would give equal elements in the same places.
bool are_laid_out_alike(const Piece& a, const Piece& b) {
  const auto is_same_axis = [](const Axis& x, const Axis& y) {
    return x.extent == y.extent && x.source_stride == y.source_stride &&
           x.target_stride == y.target_stride;
  };
  const auto is_plain_file = [](const Source& source) {
    return source.file && !source.file->encoding && !source.frame;
  };
  return is_plain_file(a.source) && is_plain_file(b.source) && a.target == b.target &&
         std::ranges::equal(a.axes, b.axes, is_same_axis) && a.conversion == b.conversion;
}

bool have_same_checksum(const Piece& a, const Piece& b) {
  const Checksum& first = a.source.checksum;
  const Checksum& second = b.source.checksum;
  return first.kind == Checksum::Kind::whole && second.kind == first.kind && !is_borrowed(first) &&
         !is_borrowed(second) && first.expected == second.expected &&
         first.end - first.begin == second.end - second.begin &&
         a.offset - first.begin == b.offset - second.begin;
}

// Compares a part of `file` with what lies `distance` bytes further on in `other`.
bool is_mapped_the_same(const ReadPart& part, const File& file, const File& other,
                        std::int64_t distance) {
  const std::span<const Axis> axes = part.piece.axes;
  const std::int64_t element = size_of(part.piece.conversion.stored());
  const auto size = static_cast<std::size_t>(part.end - part.begin);
  const auto first = file.map(part.begin, part.end - part.begin);
  const auto second = other.map(part.begin + distance, part.end - part.begin);
  if (!first || !second || axes.back().source_stride != element) return false;
  const MappedReadGuard first_guard({first.get(), size});
  const MappedReadGuard second_guard({second.get(), size});
  bool is_same = true;
  for_each_index(axes.first(axes.size() - 1), first.get(), nullptr,
                 [&](const std::byte* run, std::byte* /*target*/) {
                   is_same = is_same && std::memcmp(run, second.get() + (run - first.get()),
                                                    axes.back().extent * element) == 0;
                 });
  file.require_unchanged();
  other.require_unchanged();
  return is_same && !first_guard.failed() && !second_guard.failed();
}

}  // namespace

bool Engine::are_surely_equal(const Entry& first, const Entry& second, const Box& box) try {
  std::array<std::vector<Piece>, 2> sides;
  const Destination imagined{nullptr, row_major_strides(box.shape, size_of(first.dtype))};
  collect_pieces(first, {}, box, imagined, sides[0]);
  collect_pieces(second, {}, box, imagined, sides[1]);
  if (sides[0].size() != sides[1].size()) return false;
  for (std::size_t i = 0; i < sides[0].size(); ++i) {
    Piece& a = sides[0][i];
    Piece& b = sides[1][i];
    for (Piece* piece : {&a, &b}) {
      if (piece->source.frame && !piece->source.frame->is_small())
        apply_frame(*piece, resolve(piece->source.frame, *piece->source.file));
    }
    if (!are_laid_out_alike(a, b)) return false;
    if (have_same_checksum(a, b)) continue;

    const auto file = files_.get(*a.source.file);
    const auto other = files_.get(*b.source.file);
    const std::int64_t distance = b.offset - a.offset;
    a.source.checksum = {};  // The copy that is loaded is verified then.
    std::vector<ReadPart> parts;
    for (Read& read : make_plan({std::move(a)}, {read_size_}).reads)
      std::ranges::move(read.parts, std::back_inserter(parts));
    std::atomic<bool> is_same = true;
    const auto compare = [&](std::size_t /*worker*/, std::size_t part) {
      if (!is_same) return;
      if (!is_mapped_the_same(parts[part], *file, *other, distance)) return is_same.store(false);
      tally_.bytes_read += 2 * (parts[part].end - parts[part].begin);
      tally_.reads += 2;
    };
    for_each(parts.size(), threads_, compare, options_.pulse);
    if (!is_same) return false;
  }
  return true;
} catch (const IoError&) {
  return false;  // Perhaps only other ranks see the file.
}

}  // namespace shardwright
