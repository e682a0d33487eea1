#pragma once

#include <map>

#include "runtime/engine/local/engine.h"
#include "runtime/group/communicator.h"

namespace shardwright {

/// Plain data that says what one rank reads, sends and receives, round by round.
struct ExchangePlan {
  /// The transfers with a few peers, which fit the receive buffer together.
  struct Window {
    std::vector<Transfer> sends;
    std::vector<Transfer> receives;
    /// From the receive buffer into targets.
    std::vector<Piece> unpack;
  };
  struct Round {
    /// Fills a send buffer, and this rank's own targets from the same reads.
    Plan pack;
    /// In window k, a rank sends to the k-th few ranks after it and receives from as many before
    /// it. All ranks take them in that order, so each transfer meets its counterpart. MPI's, then
    /// NCCL's.
    std::array<std::map<int, Window>, 2> windows;
  };

  /// What involves no other rank.
  Plan alone;
  /// As many on every rank.
  std::vector<Round> rounds;
  /// Null unless some rank uses it.
  DeviceTransport* nccl = nullptr;
  /// The memory that the rest points into.
  std::vector<Tensor> buffers;
};

/// Collective. Each round's transfers overlap with the next round's reads. Ranks agree on every
/// round before it is sent, so nothing that failed is passed on and nobody waits for it. Calls
/// `landed` whenever this rank has finished a step.
void run_exchange(Communicator& group, Engine& engine, const ExchangePlan& plan,
                  const std::function<void()>& landed);

}  // namespace shardwright
