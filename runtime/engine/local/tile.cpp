#include "runtime/engine/local/tile.h"

#include <algorithm>
#include <array>

#include "runtime/device/host/cast.h"
#include "shard/dtype_traits.h"
#include "shard/geometry.h"
#include "shard/plan.h"
#include "shard/relay.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

constexpr std::int64_t kScratchAlignment = 64;

// Sets the dtype that the kernel is to give, and returns the casts that remain.
Conversion choose_dtype(const Piece& piece, KernelCall& call) {
  const Conversion& conversion = piece.conversion;
  const std::span<const DType> dtypes = conversion.dtypes();
  std::size_t step = 0;
  if (call.computation->has_default_dtype && dtypes.size() > 1 && is_computable(dtypes[1])) {
    step = 1;
    // A cast that would change no value of the default dtype allows everything.
    if (!cast_is_exact(dtypes[0], dtypes[1])) call.loss = conversion.loss(1);
  }
  call.dtype = dtypes[step];
  Conversion rest(call.dtype);
  while (++step < dtypes.size()) rest.cast_to(dtypes[step], conversion.loss(step));
  return rest;
}

// The first is the larger. An axis that is left with one index is removed.
std::array<Piece, 2> halves_along(const Piece& piece, std::size_t number) {
  std::array halves{piece, piece};
  const Axis axis = piece.axes[number];
  const std::int64_t first = halves[0].axes[number].extent = (axis.extent + 1) / 2;
  halves[1].axes[number].extent -= first;
  halves[1].offset += first * axis.source_stride;
  halves[1].target += first * axis.target_stride;
  for (Piece& half : halves) std::erase_if(half.axes, [](const Axis& a) { return a.extent == 1; });
  return halves;
}

}  // namespace

bool SharedInput::has(const Computation& of, const Box& wanted) const {
  return &of == computation.get() && fits(relative_to(wanted, box), box.shape);
}

// Rows are best kept whole. But if the right half of a product has to be in the scratch, that gets
// smaller only with fewer columns.
void Tile::cut(const Piece& piece, std::int64_t room, const SharedInput* shared,
               const std::function<void(const Piece&, std::int64_t)>& emit) {
  const auto scratch_for = [shared](const Piece& part) {
    static std::byte nowhere;  // Nothing is written, so any address will do.
    return Tile(part, &nowhere, shared).used_;
  };
  const std::int64_t needed = scratch_for(piece);
  if (needed <= room || piece.axes.empty()) return emit(piece, needed);
  std::array<Piece, 2> halves = halves_along(piece, 0);
  if (const std::int64_t by_rows = scratch_for(halves[0]); by_rows > room) {
    std::array<Piece, 2> by_columns = halves_along(piece, piece.axes.size() - 1);
    if (scratch_for(by_columns[0]) < by_rows - by_rows / 4) halves = std::move(by_columns);
  }
  for (const Piece& half : halves) cut(half, room, shared, emit);
}

Tile::Tile(const Piece& piece, std::byte* scratch, const SharedInput* shared)
    : scratch_(scratch), computation_(piece.source.computed) {
  add(piece, shared);
}

std::byte* Tile::take(std::int64_t size) {
  std::byte* start = scratch_ + used_;
  used_ += (size + kScratchAlignment - 1) / kScratchAlignment * kScratchAlignment;
  return start;
}

void Tile::add(const Piece& piece, const SharedInput* shared) {
  const Computation& computation = *piece.source.computed;
  Step step{KernelCall{&computation, computed_box(piece)}, piece};
  KernelCall& call = step.call;
  const std::vector<Box> boxes = computation.input_boxes(call.box);
  std::vector<Piece> wanted;
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    const Entry& input = *computation.inputs[i];
    if (i == 0 && shared != nullptr && shared->has(computation, boxes[0])) {
      call.inputs.push_back(shared->elements.slice(relative_to(boxes[0], shared->box)).data());
      call.right_pitch = shared->box.shape[1];
      continue;
    }
    std::byte* place = take(numel(boxes[i].shape) * size_of(input.dtype));
    call.inputs.push_back(place);
    collect_pieces(input, piece.name, boxes[i],
                   {place, row_major_strides(boxes[i].shape, size_of(input.dtype))}, wanted);
  }
  for (Piece& input : wanted) {
    if (input.source.computed) {
      cut_computed(input, numel(input.source.computed->shape),
                   [&](const Piece& part) { add(part, nullptr); });
    } else {
      inputs.push_back(std::move(input));
    }
  }

  Piece& store = step.store;
  const Conversion rest = choose_dtype(piece, call);
  const std::int64_t element = size_of(call.dtype);
  StoredView in_box;
  in_box.strides = row_major_strides(call.box.shape, element);
  in_box.offset = -dot(call.box.offset, in_box.strides);
  apply_layout(store, computation.shape, in_box);
  store.source = Source{};
  store.conversion = rest;
  simplify_axes(store.axes, element, size_of(rest.result()));
  if (store.target_device.is_host() && is_plain_run(store)) {
    call.result = store.target;
  } else {
    call.result = take(numel(call.box.shape) * element);
    store.source.memory = {std::shared_ptr<void>(), call.result};
  }
  steps_.push_back(std::move(step));
}

void Tile::compute(const Store& store) const {
  for (const Step& step : steps_) {
    try {
      run_kernel(step.call);
    } catch (const CastRefusal& refusal) {
      refusal.raise_for(step.store.name);
    }
    if (step.store.source.memory) store(step.store);
  }
}

}  // namespace shardwright
