#pragma once

// runtime/device/ copies and casts strided memory, on the host and on GPUs. It may use shard/, and
// knows no file and no rank. Start with Mover, below. It has host/ do the CPU's loops, and reaches
// CUDA only through driver.h, which the module in cuda/ implements.

#include <array>
#include <functional>
#include <map>

#include "runtime/device/gpu.h"
#include "runtime/device/host/copy.h"

namespace shardwright {

/// One thread's means of copying pieces, whether their ends are on the host or on GPUs. Elements
/// cross the bus back to back, through two slabs in turn, so that one is filled while the other is
/// on its way. A GPU that has our kernel scatters, and makes the casts that cannot overflow.
/// Copies to a GPU have arrived only after finish().
class Mover {
 public:
  explicit Mover(std::int64_t slab_size) : slab_size_(slab_size) {}
  Mover(Mover&&) = default;
  ~Mover();

  /// Takes the slabs for a GPU now, since allocating later could wait for other ranks.
  void reserve(Device device) { lane(device); }
  /// A piece from memory, of any size.
  void copy(Piece piece, Caching caching);
  /// For a piece whose source is on the host, with simplified axes that span at most a slab: calls
  /// `produce` with one from the same source into host memory, and sees its result to the target.
  void fill(const Piece& piece, const std::function<void(const Piece&)>& produce);
  void finish();

 private:
  /// The two slabs for one GPU, which of them is being filled, and how far.
  struct Lane {
    std::array<std::shared_ptr<Slab>, 2> slabs;
    std::size_t turn = 0;
    std::int64_t used = 0;
  };
  /// Room in a slab that no queued work uses.
  struct Room {
    Stream& stream;
    std::byte* pinned;
    std::byte* on_gpu;
  };

  Lane& lane(Device device);
  Room take_room(Device device, std::int64_t size);
  void download(const Piece& piece, Caching caching);

  std::int64_t slab_size_;
  std::map<DeviceBackend*, Lane> lanes_;
};

}  // namespace shardwright
