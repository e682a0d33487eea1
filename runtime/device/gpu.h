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
  /// These two load the CUDA module, and throw an Error that says why if there is no such GPU.
  static int count();
  static Gpu& open(int index);
  static Gpu& of(Device device) { return static_cast<Gpu&>(*device.backend()); }

  Driver& driver() { return *driver_; }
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
