#pragma once

#include <mutex>
#include <vector>

#include "runtime/device/driver.h"
#include "shard/device_backend.h"

namespace shardwright {

/// What one copy to or from a GPU passes through: pinned memory, as much on the GPU, and a stream.
struct Slab {
  std::int64_t size = 0;
  std::shared_ptr<std::byte> pinned;
  std::shared_ptr<std::byte> on_gpu;
  std::unique_ptr<Stream> stream;
};

/// A GPU of this process. Thread-safe.
class Gpu final : public DeviceBackend {
 public:
  /// These load the CUDA module, and throw an Error that says why if there is no such GPU.
  static GpuList list();
  static int count() { return static_cast<int>(list().names.size()); }
  static Gpu& open(int index);
  static Gpu& of(Device device) { return static_cast<Gpu&>(*device.backend()); }

  /// Gives a function that frees device memory which the caller only caches, as PyTorch does. It is
  /// called when memory is short, on any thread, and with no lock of ours held.
  static void reclaim_memory_with(void (*reclaim)());
  /// Calls that function, if there is one.
  static void reclaim_memory();

  Driver& driver() { return *driver_; }
  /// Without it the host does all strided copies and casts, and only runs of bytes cross the bus.
  bool has_kernel() const { return driver_->why_no_kernel().empty(); }
  /// A slab of at least `size` bytes. Pinning is slow, so it returns to a pool when it is let go,
  /// by which time its stream must be idle.
  std::shared_ptr<Slab> lease(std::int64_t size);

  int index() const override { return index_; }
  std::shared_ptr<std::byte> allocate(std::int64_t size) override;
  void zero(std::byte* data, std::int64_t size) override;
  void copy(const Tensor& source, const Tensor& target) override;

 private:
  Gpu(int index, std::unique_ptr<Driver> driver) : index_(index), driver_(std::move(driver)) {}

  int index_;
  std::unique_ptr<Driver> driver_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Slab>> idle_;
};

}  // namespace shardwright
