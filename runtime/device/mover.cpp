#include "runtime/device/mover.h"

#include <algorithm>

#include <shardwright/error.h>

#include "runtime/device/host/cast.h"
#include "shard/relay.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

constexpr std::int64_t kAlignment = 256;

const std::byte* address_of(const Piece& piece) { return piece.source.memory.get() + piece.offset; }

void simplify(Piece& piece) {
  simplify_axes(piece.axes, size_of(piece.conversion.stored()), size_of(piece.conversion.result()));
}

// A broadcast tensor repeats its elements. Then the stored bytes cross the bus as they are, once,
// and the GPU does the repeating.
Relay smallest_relay(const Piece& piece) {
  Relay relay(piece);
  const std::int64_t span = source_span(piece.axes, size_of(piece.conversion.stored()));
  if (span < relay.size) {
    relay.size = span;
    relay.pack.axes = {{span, 1, 1}};
    relay.pack.conversion = Conversion(DType::uint8);
    relay.unpack.axes = piece.axes;
    relay.unpack.conversion = piece.conversion;
  }
  return relay;
}

std::int64_t larger_element(const Piece& piece) {
  return std::max(size_of(piece.conversion.stored()), size_of(piece.conversion.result()));
}

bool has_kernel(Device device) { return Gpu::of(device).has_kernel(); }

// So that a relay's buffer has the elements in the order in which one end of the piece has them.
Piece in_order_of(std::int64_t Axis::*stride, Piece piece) {
  std::ranges::sort(piece.axes, std::greater(), stride);
  return piece;
}

// Copies a piece that converts nothing, with simplified axes, as rows of bytes.
void copy_as_rows(Stream& stream, const Piece& piece) {
  std::span<const Axis> axes = piece.axes;
  std::int64_t width = size_of(piece.conversion.stored());
  if (axes.back().source_stride == width && axes.back().target_stride == width) {
    width *= axes.back().extent;
    axes = axes.first(axes.size() - 1);
  }
  if (axes.empty()) return stream.copy(address_of(piece), piece.target, width);
  for_each_index(axes.first(axes.size() - 1), address_of(piece), piece.target,
                 [&](const std::byte* source, std::byte* target) {
                   stream.copy_rows(axes.back(), width, source, target);
                 });
}

// For a GPU without the kernel: the stored elements cross the bus as they lie there.
Relay relay_of_stored(const Piece& piece) {
  Relay relay(in_order_of(&Axis::source_stride, piece));
  relay.pack.conversion = Conversion(piece.conversion.stored());
  relay.unpack.conversion = piece.conversion;
  return relay;
}

}  // namespace

Mover::~Mover() {
  try {
    finish();
  } catch (const Error&) {
    // Only reached while another error is on its way.
  }
}

Mover::Lane& Mover::lane(Device device) {
  auto known = lanes_.find(device.backend());
  if (known == lanes_.end()) {
    Gpu& gpu = Gpu::of(device);
    known = lanes_.emplace(&gpu, Lane{{gpu.lease(slab_size_), gpu.lease(slab_size_)}}).first;
  }
  return known->second;
}

Mover::Room Mover::take_room(Device device, std::int64_t size) {
  if (size > slab_size_) throw Error("internal error: a piece is larger than a pinned buffer");
  Lane& own = lane(device);
  if (own.used + size > slab_size_) {
    own.turn = 1 - own.turn;
    own.slabs[own.turn]->stream->wait();
    own.used = 0;
  }
  const Slab& slab = *own.slabs[own.turn];
  const Room room{*slab.stream, slab.pinned.get() + own.used, slab.on_gpu.get() + own.used};
  own.used = std::min(slab_size_, own.used + (size + kAlignment - 1) / kAlignment * kAlignment);
  return room;
}

void Mover::fill(const Piece& piece, const std::function<void(const Piece&)>& produce) try {
  if (piece.target_device.is_host()) return produce(piece);
  // The GPU's kernel cannot report a value that overflows, so the host makes such casts.
  const bool scatters_on_gpu = has_kernel(piece.target_device);
  const bool casts_on_host = !scatters_on_gpu || piece.conversion.needs_checking();
  Relay relay = !scatters_on_gpu ? Relay::after_casts(in_order_of(&Axis::target_stride, piece))
                : casts_on_host  ? Relay::after_casts(piece)
                                 : smallest_relay(piece);
  if (casts_on_host && relay.size > slab_size_) {
    // The results outgrow a slab. From memory, copy() can take them a part at a time.
    relay = smallest_relay(piece);
    std::vector<std::byte> stored(relay.size);
    relay.place(stored.data());
    simplify(relay.pack);
    produce(relay.pack);
    return copy(std::move(relay.unpack), Caching::cached);
  }
  const Room room = take_room(piece.target_device, relay.size);
  relay.place(room.pinned);
  simplify(relay.pack);
  produce(relay.pack);
  if (!scatters_on_gpu || is_plain_run(relay.unpack)) {
    copy_as_rows(room.stream, relay.unpack);
  } else {
    room.stream.copy(room.pinned, room.on_gpu, relay.size);
    room.stream.copy_elements(relay.unpack.axes, relay.unpack.conversion, room.on_gpu,
                              piece.target);
  }
} catch (const CastRefusal& refusal) {
  refusal.raise_for(piece.name);
}

// The GPU gathers, so what crosses the bus is already in the target's order. It also casts, unless
// the values must be checked.
void Mover::download(const Piece& piece, Caching caching) {
  const bool gathers_on_gpu = has_kernel(piece.source.device);
  Relay relay = !gathers_on_gpu                     ? relay_of_stored(piece)
                : piece.conversion.needs_checking() ? Relay(piece)
                                                    : Relay::after_casts(piece);
  Piece& gather = relay.pack;
  const std::int64_t size = relay.size;
  simplify(gather);
  const Room room = take_room(piece.source.device, size);
  relay.place(room.pinned);
  if (!gathers_on_gpu || is_plain_run(gather)) {
    copy_as_rows(room.stream, gather);
  } else {
    room.stream.copy_elements(gather.axes, gather.conversion, address_of(piece), room.on_gpu);
    room.stream.copy(room.on_gpu, room.pinned, size);
  }
  room.stream.wait();
  copy(std::move(relay.unpack), caching);
}

void Mover::copy(Piece piece, Caching caching) {
  simplify(piece);
  const auto copy_on_host = [caching](const Piece& host) {
    copy_elements(host.axes, host.conversion, address_of(host), host.target, caching);
  };
  const Device from = piece.source.device;
  if (from.is_host() && piece.target_device.is_host()) return fill(piece, copy_on_host);
  if (from == piece.target_device &&
      (is_plain_run(piece) || (has_kernel(from) && !piece.conversion.needs_checking()))) {
    Stream& stream = take_room(from, 0).stream;
    if (!is_plain_run(piece))
      return stream.copy_elements(piece.axes, piece.conversion, address_of(piece), piece.target);
    return stream.copy(address_of(piece), piece.target,
                       piece.axes[0].extent * piece.axes[0].source_stride);
  }
  if (from.is_host()) {
    split_piece(piece, slab_size_ / larger_element(piece), [&](Piece cut) {
      simplify(cut);
      fill(cut, copy_on_host);
    });
    return;
  }
  if (has_kernel(from)) piece = in_order_of(&Axis::target_stride, std::move(piece));
  split_piece(piece, slab_size_ / larger_element(piece),
              [&](const Piece& cut) { download(cut, caching); });
}

void Mover::finish() {
  // Every stream is waited for, so that nothing still writes to a target after an error.
  std::exception_ptr failure;
  for (auto& item : lanes_) {
    for (const std::shared_ptr<Slab>& slab : item.second.slabs) {
      try {
        slab->stream->wait();
      } catch (const Error&) {
        if (!failure) failure = std::current_exception();
      }
    }
    item.second.used = 0;
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace shardwright
