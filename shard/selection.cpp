#include "shard/selection.h"

#include <algorithm>
#include <numeric>

#include "shard/geometry.h"

namespace shardwright {
namespace {

using Loop = Selection::Loop;

// The position of the loop that has the largest step in `dim`.
std::size_t outermost_loop(const Selection& selection, std::size_t dim) {
  const auto step_in_dim = [dim](const Loop& loop) { return loop.dim == dim ? loop.step : 0; };
  return std::ranges::max_element(selection.loops, {}, step_in_dim) - selection.loops.begin();
}

// `selection` with its loop at position `number` cut down to `count` turns from turn `first` on.
Selection turns_of(Selection selection, std::size_t number, std::int64_t first,
                   std::int64_t count) {
  Loop& loop = selection.loops[number];
  selection.origin[loop.dim] += first * loop.step;
  selection.target += first * loop.target_stride;
  loop.extent = count;
  if (count == 1) selection.loops.erase(selection.loops.begin() + std::ptrdiff_t(number));
  return selection;
}

// Turns flat indices into those of a shape with these row-major `strides`, one dimension at a time.
// On entry, the dimensions before `dim` are done, and the last dimension of `selection` holds the
// flat index within all the others.
//
// A loop whose step is a multiple of a row becomes a loop over `dim`. If the remaining loops stay
// within one row, `dim` is done. Otherwise the outermost of them crosses rows, and is cut into runs
// that do not. Runs that recur at the same place in later rows become one more loop, which keeps
// the number of selections small.
void unravel(Selection selection, const Strides& strides, std::size_t dim,
             const Selection::Visit& visit) {
  const std::size_t last = strides.size() - 1;
  if (dim == last) return visit(std::move(selection));
  const std::int64_t row = strides[dim];
  selection.origin[dim] += selection.origin[last] / row;
  const std::int64_t start = selection.origin[last] %= row;
  for (Loop& loop : selection.loops) {
    if (loop.dim == last && loop.step % row == 0)
      loop = {loop.extent, dim, loop.step / row, loop.target_stride};
  }
  const std::int64_t reach = selection.reach(last);
  if (start + reach < row) return unravel(std::move(selection), strides, dim + 1, visit);

  const std::size_t number = outermost_loop(selection, last);
  const Loop outer = selection.loops[number];
  // After this many turns, the loop is at the same place in a later row.
  const std::int64_t period = row / std::gcd(outer.step, row);
  std::int64_t done = 0;
  if (const std::int64_t periods = outer.extent / period; periods > 1) {
    Selection repeated = turns_of(selection, number, 0, period);
    repeated.loops.push_back({periods, last, outer.step * period, outer.target_stride * period});
    unravel(std::move(repeated), strides, dim, visit);
    done = periods * period;
  }
  const std::int64_t inner = reach - (outer.extent - 1) * outer.step;
  while (done < outer.extent) {
    const std::int64_t room = row - 1 - (start + done * outer.step) % row - inner;
    const std::int64_t count =
        std::clamp<std::int64_t>(room / outer.step + 1, 1, outer.extent - done);
    unravel(turns_of(selection, number, done, count), strides, dim, visit);
    done += count;
  }
}

// Joins loops that continue one another both in the tensor and in the target.
void merge_loops(std::vector<Loop>& loops) {
  std::ranges::sort(loops, std::greater(), &Loop::step);
  for (std::size_t i = loops.size(); i-- > 1;) {
    const Loop inner = loops[i];
    Loop& outer = loops[i - 1];
    if (outer.step != inner.step * inner.extent ||
        outer.target_stride != inner.target_stride * inner.extent)
      continue;
    outer = {outer.extent * inner.extent, inner.dim, inner.step, inner.target_stride};
    loops.erase(loops.begin() + std::ptrdiff_t(i));
  }
}

}  // namespace

Selection::Selection(const Box& box, const Destination& destination)
    : origin(box.offset), target(destination.data), device(destination.device) {
  for (std::size_t d = 0; d < box.shape.size(); ++d) {
    if (box.shape[d] > 1) loops.push_back({box.shape[d], d, 1, destination.strides[d]});
  }
}

std::int64_t Selection::reach(std::size_t dim) const {
  std::int64_t sum = 0;
  for (const Loop& loop : loops) sum += loop.dim == dim ? (loop.extent - 1) * loop.step : 0;
  return sum;
}

void Selection::clip(std::size_t dim, std::int64_t begin, std::int64_t end,
                     const Visit& visit) const {
  const std::int64_t first = origin[dim];
  const std::int64_t last = first + reach(dim);
  if (last < begin || first >= end) return;
  if (first >= begin && last < end) return visit(*this);
  const std::size_t number = outermost_loop(*this, dim);
  const Loop& outer = loops[number];
  const std::int64_t inner = last - first - (outer.extent - 1) * outer.step;
  std::int64_t turn = std::max<std::int64_t>(begin - first - inner, 0) / outer.step;
  while (turn < outer.extent && first + turn * outer.step < end) {
    const std::int64_t at = first + turn * outer.step;
    const std::int64_t inside = at < begin ? 1 : (end - 1 - at - inner) / outer.step + 1;
    const std::int64_t count = std::clamp<std::int64_t>(inside, 1, outer.extent - turn);
    turns_of(*this, number, turn, count).clip(dim, begin, end, visit);
    turn += count;
  }
}

void Selection::reshape(const Shape& from, const Shape& to, const Visit& visit) const {
  Selection flat = *this;
  flat.origin.assign(to.size(), 0);
  if (to.empty()) return visit(std::move(flat));
  const Strides strides = row_major_strides(from);
  flat.origin.back() = dot(origin, strides);
  for (Loop& loop : flat.loops)
    loop = {loop.extent, to.size() - 1, loop.step * strides[loop.dim], loop.target_stride};
  merge_loops(flat.loops);
  unravel(std::move(flat), row_major_strides(to), 0, visit);
}

// An entry that knows only boxes is asked for the box around the selection. Nothing is copied to
// the destination that it is given: that is a row-major array of one-byte elements at a dummy
// address, so that each piece's target reveals which box the piece holds. The selection is then
// clipped to each of those boxes.
void Entry::append_selected(const Selection& selection, std::vector<Piece>& pieces) const {
  const std::size_t dims = shape.size();
  Box around{selection.origin, Shape(dims)};
  for (std::size_t d = 0; d < dims; ++d) around.shape[d] = selection.reach(d) + 1;
  const Strides imagined = row_major_strides(around.shape);
  static std::byte anchor;
  std::vector<Piece> whole;
  append_pieces(around, {&anchor, imagined, selection.device}, whole);

  for (const Piece& piece : whole) {
    Box box{around.offset, Shape(dims, 1)};
    Strides strides(dims);
    for (std::size_t d = 0; d < dims; ++d) {
      box.offset[d] += (piece.target - &anchor) / imagined[d] % around.shape[d];
      for (const Axis& axis : piece.axes) {
        if (around.shape[d] == 1 || axis.extent == 1 || axis.target_stride != imagined[d]) continue;
        box.shape[d] = axis.extent;
        strides[d] = axis.source_stride;
      }
    }
    const std::function<void(const Selection&, std::size_t)> cut = [&](const Selection& part,
                                                                       std::size_t dim) {
      if (dim < dims) {
        return part.clip(dim, box.offset[dim], box.offset[dim] + box.shape[dim],
                         [&](const Selection& inside) { cut(inside, dim + 1); });
      }
      Piece& made = pieces.emplace_back(piece);
      made.offset += dot(part.origin, strides) - dot(box.offset, strides);
      made.target = part.target;
      made.axes.clear();
      for (const Loop& loop : part.loops)
        made.axes.push_back({loop.extent, loop.step * strides[loop.dim], loop.target_stride});
    };
    cut(selection, 0);
  }
}

}  // namespace shardwright
