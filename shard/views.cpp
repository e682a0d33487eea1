#include "shard/views.h"

#include <algorithm>
#include <array>

#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/selection.h"

namespace shardwright::views {
namespace {

using Pieces = std::vector<Piece>;

// An entry that turns each request for its elements into requests to the entries that it wraps.
class View final : public Entry {
 public:
  using Translate = std::function<void(Selection, Pieces&)>;

  View(const Entry& like, Shape shape, std::string defect, Translate translate)
      : Entry(like.dtype, std::move(shape), like.role),
        defect_(std::move(defect)),
        translate_(std::move(translate)) {
    valid_nbytes(this->shape, dtype);
  }

  void append_pieces(const Box& box, const Destination& destination,
                     Pieces& pieces) const override {
    translate_({box, destination}, pieces);
  }
  void append_selected(const Selection& selection, Pieces& pieces) const override {
    translate_(selection, pieces);
  }
  std::string defect() const override { return defect_; }

 private:
  std::string defect_;
  Translate translate_;
};

EntryPtr view_of(const EntryPtr& base, Shape shape, View::Translate translate) {
  return std::make_shared<View>(*base, std::move(shape), base->defect(), std::move(translate));
}

std::string describe(const Entry& entry) {
  return fmt::format("{} {}", to_string(entry.dtype), to_string(entry.shape));
}

}  // namespace

std::size_t dimension(std::int64_t dim, const Shape& shape) {
  if (dim < -std::ssize(shape) || dim >= std::ssize(shape))
    fail<UsageError>("the shape {} has no dim {}", to_string(shape), dim);
  return dim < 0 ? dim + std::ssize(shape) : dim;
}

Shape replacing(Shape shape, std::size_t dim, const Shape& sizes) {
  shape.insert(shape.erase(shape.begin() + std::ptrdiff_t(dim)), sizes.begin(), sizes.end());
  return shape;
}

EntryPtr permute(const EntryPtr& base, const std::vector<std::size_t>& dims) {
  Shape shape;
  for (std::size_t d = 0; d < std::max(dims.size(), base->shape.size()); ++d) {
    if (dims.size() != base->shape.size() || std::ranges::count(dims, d) != 1)
      fail<UsageError>("each dim of {} must be named once", to_string(base->shape));
  }
  for (const std::size_t dim : dims) shape.push_back(base->shape[dim]);
  return view_of(base, shape, [base, dims](Selection selection, Pieces& pieces) {
    const Shape origin = selection.origin;
    for (std::size_t d = 0; d < dims.size(); ++d) selection.origin[dims[d]] = origin[d];
    for (Selection::Loop& loop : selection.loops) loop.dim = dims[loop.dim];
    base->append_selected(selection, pieces);
  });
}

EntryPtr reshape(const EntryPtr& base, Shape shape) {
  const std::string wanted = to_string(shape);
  if (const auto open = std::ranges::find(shape, -1); open != shape.end()) {
    *open = 1;
    if (checked_nbytes(shape, base->dtype) > 0) *open = numel(base->shape) / numel(shape);
  }
  if (!checked_nbytes(shape, base->dtype) || numel(shape) != numel(base->shape))
    fail<UsageError>("the shape {} cannot become {}", to_string(base->shape), wanted);
  if (shape == base->shape) return base;
  return view_of(base, shape, [base, shape](const Selection& selection, Pieces& pieces) {
    selection.reshape(shape, base->shape,
                      [&](const Selection& part) { base->append_selected(part, pieces); });
  });
}

EntryPtr narrow(const EntryPtr& base, std::size_t dim, std::int64_t start, std::int64_t length) {
  if (start < 0 || length < 0 || length > base->shape[dim] - start) {
    fail<UsageError>("dim {} of {} does not hold {} indices from {} on", dim,
                     to_string(base->shape), length, start);
  }
  if (length == base->shape[dim]) return base;
  return view_of(base, replacing(base->shape, dim, {length}),
                 [base, dim, start](Selection selection, Pieces& pieces) {
                   selection.origin[dim] += start;
                   base->append_selected(selection, pieces);
                 });
}

EntryPtr expand(const EntryPtr& base, std::size_t dim, std::int64_t size) {
  return view_of(base, replacing(base->shape, dim, {size}),
                 [base, dim](Selection selection, Pieces& pieces) {
                   std::vector<Axis> repeats;
                   std::erase_if(selection.loops, [&](const Selection::Loop& loop) {
                     if (loop.dim == dim) repeats.push_back({loop.extent, 0, loop.target_stride});
                     return loop.dim == dim;
                   });
                   selection.origin[dim] = 0;
                   const std::size_t first = pieces.size();
                   base->append_selected(selection, pieces);
                   for (Piece& piece : std::span(pieces).subspan(first))
                     piece.axes.insert(piece.axes.end(), repeats.begin(), repeats.end());
                 });
}

EntryPtr concat(std::vector<EntryPtr> parts, std::size_t dim) {
  const EntryPtr first = parts[0];
  std::vector<std::int64_t> starts{0};
  std::int64_t end = 0;
  std::string defect;
  for (const EntryPtr& part : parts) {
    if (part->dtype != first->dtype || part->shape.size() != first->shape.size() ||
        replacing(part->shape, dim, {}) != replacing(first->shape, dim, {}) ||
        __builtin_add_overflow(end, part->shape[dim], &end)) {
      fail<UsageError>("{} and {} cannot be joined along dim {}", describe(*first), describe(*part),
                       dim);
    }
    starts.push_back(end);
    if (defect.empty()) defect = part->defect();
  }
  if (parts.size() == 1) return first;
  Shape shape = replacing(first->shape, dim, {starts.back()});
  auto translate = [parts = std::move(parts), starts = std::move(starts), dim](
                       const Selection& selection, Pieces& pieces) {
    const std::int64_t last = selection.origin[dim] + selection.reach(dim);
    for (std::size_t i =
             std::ranges::upper_bound(starts, selection.origin[dim]) - starts.begin() - 1;
         starts[i] <= last; ++i) {
      selection.clip(dim, starts[i], starts[i + 1], [&](Selection inside) {
        inside.origin[dim] -= starts[i];
        parts[i]->append_selected(inside, pieces);
      });
    }
  };
  return std::make_shared<View>(*first, std::move(shape), defect, std::move(translate));
}

EntryPtr stack(std::vector<EntryPtr> parts, std::size_t dim) {
  const EntryPtr first = parts[0];
  Shape shape = first->shape;
  shape.insert(shape.begin() + std::ptrdiff_t(dim), 1);
  for (EntryPtr& part : parts) {
    if (part->shape != first->shape || part->dtype != first->dtype)
      fail<UsageError>("{} and {} cannot be stacked", describe(*first), describe(*part));
    part = reshape(part, shape);
  }
  return concat(std::move(parts), dim);
}

EntryPtr zeros(DType dtype, const Shape& shape) {
  alignas(16) static constexpr std::array<std::byte, 16> kZero{};
  return make_entry(dtype, shape,
                    {.source = Source{.memory = {std::shared_ptr<void>(), kZero.data()}},
                     .strides = Strides(shape.size(), 0)});
}

}  // namespace shardwright::views
