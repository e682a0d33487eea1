#pragma once

// runtime/group/transport/ says what a group needs of MPI, TCP or NCCL. It may use shard/. A
// Transport, below, moves payload. A Channel (channel.h) also carries the messages by which ranks
// keep in step, which are Outcomes (outcome.h).

#include <memory>
#include <span>
#include <string>

#include <shardwright/dtype.h>

namespace shardwright {

/// An operation in flight. Its memory must last until it is over or its transport is aborted.
class Pending {
 public:
  virtual ~Pending() = default;
  /// Makes progress, and says whether the operation is over. Throws Error if it has failed.
  virtual bool done() = 0;
};

/// Bytes that go to, or come from, another rank.
struct Transfer {
  int peer = 0;
  std::span<std::byte> bytes;
};

/// Moves payload between the ranks of a group: MPI in host memory, NCCL in device memory. Sizes
/// have no limit. Nothing here blocks, so that every wait can have a deadline. For one thread and
/// one operation at a time, on memory that no other work is still using.
class Transport {
 public:
  virtual ~Transport() = default;

  /// The k-th transfer that a rank sends to a peer meets the k-th that the peer receives from it in
  /// its corresponding call, and has the same size, which may be zero. No peer is the rank itself.
  virtual std::unique_ptr<Pending> exchange(std::span<const Transfer> sends,
                                            std::span<const Transfer> receives) = 0;
  /// Collective.
  virtual std::unique_ptr<Pending> broadcast(std::span<std::byte> bytes, int root) = 0;
  /// Collective. Sums float32, float64, int32 or int64 elements in place.
  virtual std::unique_ptr<Pending> all_reduce(std::span<std::byte> bytes, DType dtype) = 0;

  /// Stops what is in flight for good, and says whether it could. MPI cannot. NCCL can, unless a
  /// blocking communicator is still connecting, and is of no more use afterwards.
  virtual bool abort() noexcept = 0;
};

/// A transport in device memory, which may still be connecting.
class DeviceTransport : public Transport {
 public:
  /// Makes progress, and says whether it can be used. Throws Error if connecting has failed.
  virtual bool is_ready() = 0;
  virtual int gpu_index() const = 0;
  /// Collective. As all_reduce(), but gives the mean, of float32 or float64.
  virtual std::unique_ptr<Pending> average(std::span<std::byte> bytes, DType dtype) = 0;
};

// The entry points of libshardwright_nccl.so. The caller owns the transports.

/// "shardwright_describe_nccl": loads NCCL, or throws an Error that says why it cannot.
using DescribeNccl = void (*)(std::string& version, std::string& path);
/// "shardwright_make_nccl_id": on one rank, what all pass to OpenNccl.
using MakeNcclId = void (*)(std::string& id);
/// "shardwright_open_nccl": starts a non-blocking communicator and a stream of its own.
using OpenNccl = DeviceTransport* (*)(const std::string& id, int rank, int size, int gpu_index);
/// "shardwright_adopt_nccl": uses the caller's ncclComm_t and cudaStream_t, and destroys neither.
/// Throws UsageError unless the communicator has this rank and size.
using AdoptNccl = DeviceTransport* (*)(void* communicator, void* stream, int rank, int size);

}  // namespace shardwright
