#pragma once

// runtime/group/tcp/ connects ranks that have no MPI, as under torchrun, or whose MPI takes calls
// from one thread only. It may use transport/. Start with SocketChannel, below. A pair of ranks has
// a connection for each direction and for each of messages and payload, so that a large transfer
// never holds up a heartbeat. Each is made when there is first something to send on it.

#include <vector>

#include "runtime/group/transport/channel.h"

namespace shardwright {

/// Where a rank can be reached, and the secret that it asks of those who call.
struct SocketAddress {
  std::string host;
  int port = 0;
  std::string secret;
};

/// One rank's end of a channel over TCP, for jobs that MPI did not start. The ranks tell each other
/// their addresses by other means.
class SocketChannel : public Channel {
 public:
  static constexpr std::size_t kSecretSize = 16;

  /// Starts listening, on loopback alone if `is_local`.
  static std::unique_ptr<SocketChannel> listen(bool is_local);
  virtual int port() const = 0;
  virtual const std::string& secret() const = 0;
  /// Connects to no rank until there is something to send it. `spare` is what duplicate() gives.
  virtual void join(int rank, std::vector<SocketAddress> ranks, std::unique_ptr<Channel> spare) = 0;
};

}  // namespace shardwright
