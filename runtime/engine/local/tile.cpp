#include "runtime/engine/local/tile.h"

#include <algorithm>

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

}  // namespace

void Tile::cut(const Piece& piece, std::int64_t room,
               const std::function<void(const Piece&, std::int64_t)>& emit) {
  // Nothing is written, so any address will do.
  static std::byte nowhere;
  const std::int64_t needed = Tile(piece, &nowhere).used_;
  const std::int64_t count = numel(computed_box(piece).shape);
  if (needed <= room || count == 1) return emit(piece, needed);
  const std::int64_t cuts = (needed + room - 1) / room;
  cut_computed(piece, (count + cuts - 1) / cuts, [&](const Piece& part) { cut(part, room, emit); });
}

Tile::Tile(const Piece& piece, std::byte* scratch, const Tile* previous)
    : scratch_(scratch),
      computation_(piece.source.computed),
      first_input_(computation_->input_boxes(computed_box(piece))[0]) {
  add(piece, previous != nullptr && previous->scratch_ == scratch &&
                 previous->computation_ == computation_ && previous->first_input_ == first_input_);
}

std::byte* Tile::take(std::int64_t size) {
  std::byte* start = scratch_ + used_;
  used_ += (size + kScratchAlignment - 1) / kScratchAlignment * kScratchAlignment;
  return start;
}

void Tile::add(const Piece& piece, bool has_first_input) {
  const Computation& computation = *piece.source.computed;
  Step step{KernelCall{&computation, computed_box(piece)}, piece};
  KernelCall& call = step.call;
  const std::vector<Box> boxes = computation.input_boxes(call.box);
  std::vector<Piece> wanted;
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    const Entry& input = *computation.inputs[i];
    std::byte* place = take(numel(boxes[i].shape) * size_of(input.dtype));
    call.inputs.push_back(place);
    if (i == 0 && has_first_input) continue;
    collect_pieces(input, piece.name, boxes[i],
                   {place, row_major_strides(boxes[i].shape, size_of(input.dtype))}, wanted);
  }
  for (Piece& input : wanted) {
    if (input.source.computed) {
      cut_computed(input, numel(input.source.computed->shape),
                   [&](const Piece& part) { add(part, false); });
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
