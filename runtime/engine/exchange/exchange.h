#pragma once

// runtime/engine/exchange/ passes payload between ranks. One mechanism serves shared reads, files
// that a rank cannot see, and shards in another rank's memory. It may use local/ and group/.
// Job::plan_reads() takes these steps, and is the place to start:
//
// 1. The ranks find out whether they need each other at all (read_survey.h), and that the hosts'
//    copies of a file are equal (copies.h).
// 2. Each rank cuts its pieces into stripes of up to 2 MiB of a file (wanted_stripes.h), once it
//    knows where the bytes of large frames are (shared_frames.h). One reader is chosen for
//    each stripe (choose_readers.h). The reader of a live shard is the rank that holds it.
// 3. Each rank sends its readers orders: the pieces that it wants of a stripe (order.h). Pieces
//    carry their own addresses, so ranks may have different policies.
// 4. A reader spreads its orders over rounds that fit its send buffer (schedule.h), and tells the
//    others when to expect what (negotiation.h). The result is an ExchangePlan.
// 5. run_exchange(), below, carries it out. A rank waits only for the peers that it has in a round.
//    Each pair first tells each other that both are ready, and then finishes that round's
//    transfers, whatever happens. A rank that has failed says so instead, and the pair parts. So no
//    transfer is left waiting, and MPI, which cannot cancel one, never has to.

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
    /// From the receive buffer into targets, for each message.
    std::vector<std::vector<Piece>> unpack;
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
  /// Computed pieces whose inputs may pass between ranks. They come last, and if any rank has some,
  /// all ranks take part.
  std::optional<std::vector<Piece>> computed;
  /// What all ranks together read.
  std::int64_t bytes_of_all = 0;
  /// Null unless some rank uses it.
  DeviceTransport* nccl = nullptr;
  /// The memory that the rest points into.
  std::vector<Tensor> buffers;
  std::vector<std::shared_ptr<const std::byte>> sent_in_place;
};

/// Collective. Each round's transfers overlap with the next round's reads. Nothing that failed is
/// passed on, and nobody waits for it. Calls `after_step` whenever this rank has finished a step.
/// Returns whether any rank has used MPI, and NCCL.
std::array<bool, 2> run_exchange(Communicator& group, Engine& engine, const ExchangePlan& plan,
                                 const std::function<void()>& after_step);

}  // namespace shardwright
