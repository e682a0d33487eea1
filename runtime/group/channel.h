#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include <shardwright/dtype.h>

namespace shardwright {

/// An operation in flight.
class Pending {
 public:
  virtual ~Pending() = default;
  /// Makes progress, and says whether the operation is over.
  virtual bool done() = 0;
};

/// What a group needs of MPI or a stand-in. Nothing here blocks, so that every wait can have a
/// deadline.
class Channel {
 public:
  struct Message {
    int sender = 0;
    std::string bytes;
  };

  virtual ~Channel() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Messages from one rank to another arrive in order.
  virtual void send(int receiver, std::shared_ptr<const std::string> bytes) = 0;
  virtual bool all_sent() = 0;
  virtual std::optional<Message> receive() = 0;

  /// Collective.
  virtual std::unique_ptr<Pending> broadcast(std::span<std::byte> bytes, int root) = 0;
  /// Collective. Sums float32, float64, int32 or int64 elements in place.
  virtual std::unique_ptr<Pending> all_reduce(std::span<std::byte> bytes, DType dtype) = 0;

  /// Ends every rank of the job.
  virtual void abort(int status) = 0;
};

/// The MPI module's entry point. `communicator` is the Fortran handle of the caller's, or null for
/// the world. The caller owns the result.
using OpenMpiChannel = Channel* (*)(const int* communicator);

}  // namespace shardwright
