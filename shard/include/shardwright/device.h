#pragma once

#include <string>

namespace shardwright {

class DeviceBackend;

/// Where a tensor's elements are: in host memory, or on a GPU. A plain value. To name a GPU, see
/// <shardwright/cuda.h>.
class Device {
 public:
  /// The host.
  Device() = default;

  /// Whether this is host memory.
  bool is_host() const { return backend_ == nullptr; }
  /// The GPU's number as CUDA counts them, or -1 for the host.
  int index() const;
  /// Whether both are the host, or the same GPU.
  friend bool operator==(const Device&, const Device&) = default;

  /// For the library's own use.
  explicit Device(DeviceBackend* backend) : backend_(backend) {}
  /// For the library's own use.
  DeviceBackend* backend() const { return backend_; }

 private:
  DeviceBackend* backend_ = nullptr;
};

/// The device as PyTorch names it, such as "cpu" or "cuda:0".
std::string to_string(Device device);

}  // namespace shardwright
