#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include <shardwright/error.h>

#include "shard/piece.h"

namespace shardwright {

// What the runtime needs of CUDA. The CUDA module implements it, and turns every failure into an
// Error with CUDA's own words. Any thread may call, and finds its current device as it left it.

/// A call has failed for lack of memory, and may succeed once some has been freed.
class OutOfDeviceMemory : public Error {
 public:
  using Error::Error;
};

/// A queue of work on one GPU. Only wait() tells that the work has happened. For one thread at a
/// time.
class Stream {
 public:
  virtual ~Stream() = default;

  /// Each side is memory of this GPU, or pinned.
  virtual void copy(const std::byte* source, std::byte* target, std::int64_t size) = 0;
  /// Copies `width` bytes at each index of `rows`, between this GPU and pinned memory.
  virtual void copy_rows(const Axis& rows, std::int64_t width, const std::byte* source,
                         std::byte* target) = 0;
  virtual void zero(std::byte* target, std::int64_t size) = 0;
  /// copy_elements() within this GPU's memory, with the same bits as on the host. It checks no
  /// value, and so takes every cast for one that may overflow. There are up to 64 axes, and
  /// addresses and strides may have any alignment. It needs the kernel.
  virtual void copy_elements(std::span<const Axis> axes, const Conversion& conversion,
                             const std::byte* source, std::byte* target) = 0;

  /// Sleeps until all that was queued has happened.
  virtual void wait() = 0;
};

/// One GPU.
class Driver {
 public:
  virtual ~Driver() = default;

  /// The same in every process that uses this GPU, and different for any other GPU.
  virtual std::string identity() const = 0;
  /// Empty if the GPU has the kernel behind Stream::copy_elements().
  virtual const std::string& why_no_kernel() const = 0;
  /// These two, and freeing their results, may wait for everything on the GPU, NCCL included.
  virtual std::shared_ptr<std::byte> allocate(std::int64_t size) = 0;
  virtual std::shared_ptr<std::byte> allocate_pinned(std::int64_t size) = 0;
  /// A stream that does not wait for the default one.
  virtual std::unique_ptr<Stream> make_stream() = 0;
  /// Waits for all the work of this process on the GPU, on any stream.
  virtual void synchronize() = 0;
};

struct GpuList {
  /// The newest CUDA that the driver supports, such as "12.4".
  std::string cuda_version;
  std::vector<std::string> names;
};

// The entry points of libshardwright_cuda.so.

/// "shardwright_list_gpus": lists at least one, or else it throws an Error that says why there is
/// none.
using ListGpus = void (*)(GpuList& list);
/// "shardwright_open_gpu": the caller owns the result.
using OpenGpu = Driver* (*)(int index);

}  // namespace shardwright
