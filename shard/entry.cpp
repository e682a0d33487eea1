#include "shard/entry.h"

#include <algorithm>

#include <shardwright/value.h>

#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {
namespace {

// Appends the piece, if any, that `view` gives to `box`. The view holds the part of the tensor that
// has the shape `extents` and starts at `corner`. An empty `corner` means the origin.
void append_view(const StoredView& view, const Shape& corner, const Shape& extents, DType dtype,
                 const Box& box, const Destination& destination, std::vector<Piece>& pieces) {
  if (box.shape.size() != extents.size())
    fail<UsageError>("{} is no part of a tensor of shape {}", to_string(box), to_string(extents));
  const auto start = [&](std::size_t d) { return corner.empty() ? 0 : corner[d]; };
  const auto first = [&](std::size_t d) { return std::max(start(d), box.offset[d]); };
  const auto count = [&](std::size_t d) {
    return std::min(start(d) + extents[d], box.offset[d] + box.shape[d]) - first(d);
  };
  for (std::size_t d = 0; d < box.shape.size(); ++d) {
    if (count(d) <= 0) return;
  }
  Piece& piece = pieces.emplace_back();
  piece.source = view.source;
  piece.offset = view.offset;
  piece.target = destination.data;
  piece.target_device = destination.device;
  piece.conversion = Conversion(dtype, view.ops);
  piece.axes.reserve(box.shape.size());
  for (std::size_t d = 0; d < box.shape.size(); ++d) {
    piece.offset += (first(d) - start(d)) * view.strides[d];
    piece.target += (first(d) - box.offset[d]) * destination.strides[d];
    if (count(d) > 1) piece.axes.push_back({count(d), view.strides[d], destination.strides[d]});
  }
}

class WholeEntry final : public Entry {
 public:
  WholeEntry(DType dtype, Shape shape, Role role, StoredView view)
      : Entry(dtype, std::move(shape), role), view_(std::move(view)) {}

  void append_pieces(const Box& box, const Destination& destination,
                     std::vector<Piece>& pieces) const override {
    append_view(view_, {}, shape, dtype, box, destination, pieces);
  }

 private:
  StoredView view_;
};

class ChunkedEntry final : public Entry {
 public:
  ChunkedEntry(DType dtype, Shape shape, Role role, std::vector<Chunk> chunks)
      : Entry(dtype, std::move(shape), role), chunks_(std::move(chunks)) {
    std::erase_if(chunks_, [](const Chunk& chunk) { return chunk.box.empty(); });
  }

  void append_pieces(const Box& box, const Destination& destination,
                     std::vector<Piece>& pieces) const override {
    for (const Chunk& chunk : chunks_) append_overlap(chunk, dtype, box, destination, pieces);
  }

  std::vector<Box> stored_boxes() const override {
    std::vector<Box> boxes;
    boxes.reserve(chunks_.size());
    for (const Chunk& chunk : chunks_) boxes.push_back(chunk.box);
    return boxes;
  }

 private:
  std::vector<Chunk> chunks_;
};

class DefectiveEntry final : public Entry {
 public:
  DefectiveEntry(DType dtype, Shape shape, std::string defect)
      : Entry(dtype, std::move(shape), Role::plain), defect_(std::move(defect)) {}

  void append_pieces(const Box&, const Destination&, std::vector<Piece>&) const override {
    throw FormatError(defect_);
  }
  std::string defect() const override { return defect_; }

 private:
  std::string defect_;
};

// Another entry under a new dtype or role.
class CastEntry final : public Entry {
 public:
  CastEntry(EntryPtr base, DType dtype, Role role, CastLoss loss = CastLoss::rounding)
      : Entry(dtype, base->shape, role), base_(std::move(base)), loss_(loss) {}

  void append_pieces(const Box& box, const Destination& destination,
                     std::vector<Piece>& pieces) const override {
    const std::size_t first = pieces.size();
    base_->append_pieces(box, destination, pieces);
    cast_from(first, pieces);
  }
  void append_selected(const Selection& selection, std::vector<Piece>& pieces) const override {
    const std::size_t first = pieces.size();
    base_->append_selected(selection, pieces);
    cast_from(first, pieces);
  }
  std::vector<Box> stored_boxes() const override { return base_->stored_boxes(); }
  std::string defect() const override { return base_->defect(); }

 private:
  void cast_from(std::size_t first, std::vector<Piece>& pieces) const {
    for (Piece& piece : std::span(pieces).subspan(first)) piece.conversion.cast_to(dtype, loss_);
  }

  EntryPtr base_;
  CastLoss loss_;
};

}  // namespace

Destination destination_in(const Tensor& target) {
  Destination destination{target.data(), target.strides(), target.device()};
  for (std::int64_t& stride : destination.strides) stride *= size_of(target.dtype());
  return destination;
}

void require_readable(const Entry& entry, std::string_view name) {
  if (const std::string defect = entry.defect(); !defect.empty())
    fail<FormatError>("cannot read tensor {}: {}", quote(name), defect);
}

std::optional<Piece> first_piece_of(const Entry& entry) {
  std::vector<Piece> pieces;
  if (numel(entry.shape) > 0 && entry.defect().empty()) {
    const Shape origin(entry.shape.size(), 0);
    entry.append_pieces({origin, Shape(origin.size(), 1)}, {nullptr, origin}, pieces);
  }
  return pieces.empty() ? std::nullopt : std::optional(std::move(pieces[0]));
}

Conversion conversion_of(const Entry& entry) {
  const std::optional<Piece> first = first_piece_of(entry);
  return first ? first->conversion : Conversion(entry.dtype);
}

Chunk memory_chunk(const Box& box, const Tensor& tensor) {
  // A view of its own, so that the memory outlives a set_data() on the caller's tensor.
  const auto owner = std::make_shared<Tensor>(tensor.slice(Box::whole(tensor.shape())));
  return {box,
          {.source = Source{.memory = {owner, tensor.data()}, .device = tensor.device()},
           .strides = destination_in(tensor).strides}};
}

DType StoredTensor::dtype() const { return entry_->dtype; }
const Shape& StoredTensor::shape() const { return entry_->shape; }

std::vector<Box> Entry::stored_boxes() const {
  if (numel(shape) == 0) return {};
  return {Box::whole(shape)};
}

void append_overlap(const Chunk& chunk, DType dtype, const Box& box, const Destination& destination,
                    std::vector<Piece>& pieces) {
  append_view(chunk.view, chunk.box.offset, chunk.box.shape, dtype, box, destination, pieces);
}

EntryPtr make_entry(DType dtype, Shape shape, StoredView view, Role role) {
  return std::make_shared<WholeEntry>(dtype, std::move(shape), role, std::move(view));
}

EntryPtr make_chunked_entry(DType dtype, Shape shape, std::vector<Chunk> chunks,
                            std::string_view origin, Role role) {
  auto entry = std::make_shared<ChunkedEntry>(dtype, std::move(shape), role, std::move(chunks));
  if (const auto fault = find_coverage_fault(entry->shape, entry->stored_boxes())) {
    return make_defective_entry(dtype, entry->shape,
                                fmt::format("{}: {}", printable(origin), *fault));
  }
  return entry;
}

EntryPtr make_defective_entry(DType dtype, Shape shape, std::string defect) {
  return std::make_shared<DefectiveEntry>(dtype, std::move(shape), std::move(defect));
}

EntryPtr make_memory_entry(const Tensor& tensor) {
  return make_entry(tensor.dtype(), tensor.shape(),
                    memory_chunk(Box::whole(tensor.shape()), tensor).view, tensor.role());
}

EntryPtr make_memory_entry(const ShardedTensor& tensor) {
  std::vector<Chunk> chunks;
  for (const LocalShard& shard : tensor.local_shards()) {
    chunks.push_back(memory_chunk(shard.box, shard.tensor));
  }
  return std::make_shared<ChunkedEntry>(tensor.dtype(), tensor.shape(), tensor.role(),
                                        std::move(chunks));
}

EntryPtr make_cast_entry(EntryPtr base, DType dtype, CastLoss loss) {
  if (base->dtype == dtype) return base;
  return std::make_shared<CastEntry>(base, dtype, base->role, loss);
}

EntryPtr make_untied_entry(const EntryPtr& base) {
  return std::make_shared<CastEntry>(base, base->dtype, base->role);
}

EntryPtr make_role_entry(EntryPtr base, Role role) {
  if (base->role == role) return base;
  return std::make_shared<CastEntry>(base, base->dtype, role);
}

}  // namespace shardwright
