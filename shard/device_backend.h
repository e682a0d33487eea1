#pragma once

#include <memory>

#include <shardwright/tensor.h>

namespace shardwright {

/// The operations that a Tensor needs from its GPU. runtime/device implements them, so that shard/
/// need not know CUDA. There is one backend for each GPU, and it lives as long as the process. Each
/// call has finished when it returns.
class DeviceBackend {
 public:
  virtual ~DeviceBackend() = default;
  virtual int index() const = 0;
  virtual std::shared_ptr<std::byte> allocate(std::int64_t size) = 0;
  virtual void zero(std::byte* data, std::int64_t size) = 0;
  /// Between tensors of one shape and dtype, of which one at least is on this GPU.
  virtual void copy(const Tensor& source, const Tensor& target) = 0;
};

}  // namespace shardwright
