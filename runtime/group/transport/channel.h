#pragma once

#include <memory>
#include <optional>
#include <string>

#include "runtime/group/transport/transport.h"

namespace shardwright {

/// What a group needs of MPI or a stand-in. Nothing here blocks, so that every wait can have a
/// deadline.
class Channel : public Transport {
 public:
  /// Leaves room for an envelope within what MPI can count.
  static constexpr std::size_t kLongestText = std::size_t{2047} << 20;

  struct Message {
    int sender = 0;
    std::string bytes;
  };

  /// As reports call it: "mpi" or "tcp".
  virtual std::string_view name() const = 0;
  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Messages from one rank to another arrive in order.
  virtual void send(int receiver, std::shared_ptr<const std::string> bytes) = 0;
  virtual bool all_sent() = 0;
  /// Once all_sent() has said no: a rank that has yet to take its message.
  virtual int late_receiver() const = 0;
  virtual std::optional<Message> receive() = 0;
  /// From now on, messages pass only between this rank and these. So any other may leave the job
  /// without receive() failing for it.
  virtual void set_neighbours(std::span<const int> /*ranks*/) {}
  /// A channel that need not be polled sleeps until it has news, or briefly, and returns true.
  virtual bool await_news() { return false; }

  /// Collective, straight after a round, and with no transfer under way. Frees what the channel
  /// keeps for the peers of past transfers.
  virtual void release_peers() {}

  /// The host name or address by which the other ranks reach this one; empty if that is not known.
  virtual std::string own_address() const { return {}; }
  /// Whether a duplicate may be used by another thread at the same time.
  virtual bool allows_threads() const = 0;
  /// Collective. Once the result is done, `copy` is a channel of its own between the same ranks.
  virtual std::unique_ptr<Pending> duplicate(std::unique_ptr<Channel>& copy) = 0;
  /// Has `hook` called before the library behind the channel shuts down.
  virtual void before_finalize(void (*hook)()) = 0;

  /// Before end_job(): tells the other ranks why, if they would otherwise blame this one.
  virtual void announce_end(const std::string& /*cause*/) noexcept {}
  /// Ends every rank of the job.
  virtual void end_job(int status) = 0;
};

}  // namespace shardwright
