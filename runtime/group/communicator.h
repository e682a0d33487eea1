#pragma once

// runtime/group/ lets the ranks of a job act, and fail, together. It may use shard/, device/ and
// the store's activity.h and patience.h. Start with collectives.h, which is what jobs call.
// Communicator, below, carries those calls along a tree (tree.h), over a Channel: MPI's (mpi/) or
// one of TCP (tcp/). nccl/ moves payload between GPUs, and waiting/ has what keeps a wait from
// lasting for ever.

#include <any>
#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include <shardwright/device.h>

#include "formats/store/patience.h"
#include "runtime/group/collectives.h"
#include "runtime/group/topology.h"
#include "runtime/group/transport/channel.h"
#include "runtime/group/transport/outcome.h"
#include "runtime/group/tree.h"
#include "runtime/group/waiting/awake_clock.h"
#include "runtime/group/waiting/progress.h"
#include "runtime/group/waiting/stall_watch.h"

namespace shardwright {

inline constexpr std::chrono::milliseconds kDefaultTimeout = std::chrono::minutes(10);

class Backoff;

/// What tests and simulations, which run many ranks in one process, may change.
struct GroupSetup {
  /// See TreePlace. The same on every rank.
  int fan_out = 8;
  /// Empty for this machine's name.
  std::string host;
  /// Whether a thread ends the process when this rank is stuck.
  bool watches_for_stalls = true;
};

/// Keeps ranks in step by rounds: the outcomes of their work travel up a tree, and rank 0's answer
/// comes down. So an error reaches every rank with its cause, and a silent rank is known by name.
class Communicator final : public Collectives {
 public:
  /// No channel means a group of one.
  explicit Communicator(std::unique_ptr<Channel> channel = nullptr, GroupSetup setup = {});

  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }
  std::chrono::milliseconds timeout() const { return timeout_; }
  /// While this says so, the rank's work fails, as for Ctrl-C. If the other ranks do not follow, it
  /// stops waiting for them, and the group is of no more use. May be empty.
  void set_interrupt(std::function<bool()> is_interrupted) {
    is_interrupted_ = std::move(is_interrupted);
    interrupted_at_.reset();
    patience_->is_interrupted = false;
  }
  /// Makes a remote request that gets nowhere fail, with its own cause, before the group would take
  /// its rank for stuck, and soon after an interruption. Every round does so for its work.
  PatienceScope lend_patience();
  /// Where saves keep what they can use again, for as long as the group lives.
  std::any& save_cache() { return save_cache_; }
  ProgressBoard& progress() { return progress_; }
  /// Of a group of several ranks only.
  Channel& channel() { return *channel_; }

  /// Collective. The same ranks again, for another thread. If the channel takes calls from one
  /// thread only, they talk over TCP; where that fails too, this gives null on every rank.
  std::shared_ptr<Communicator> duplicate_for_thread();
  /// Collective the first time. From then on, the tree follows the hosts.
  const Topology& topology();
  /// The name by which that tells this rank's host from others.
  std::string host() const { return setup_.host.empty() ? host_name() : setup_.host; }
  const TreePlace& tree() const { return tree_; }

  /// For long work to call as it makes progress: extends this rank's deadline, and throws if the
  /// round has already failed elsewhere. An operation on a file extends the deadline by itself.
  void pulse();
  /// For work that is going to throw, but has transfers to wind up first. Makes pulse() throw on
  /// the other ranks without waiting for that.
  void stop_others(const Outcome& cause);

  // Unlike a round, these cannot survive a rank that stays away. So they come first in a round's
  // work, or straight after a round.

  /// Starts an operation on one of this group's transports, and waits for it. If it fails, or the
  /// round fails elsewhere and it does not end, NCCL is aborted and this throws; the other ranks
  /// abort theirs as the round ends. It waits for as long as any rank makes progress.
  void transfer(std::string_view phase, Transport& transport,
                const std::function<std::unique_ptr<Pending>()>& start);

  /// Collective. NCCL, started on `device` unless the group has it already; or null, on every rank,
  /// if that cannot be. It lasts until the next call, or a transfer() that fails. A start that has
  /// failed is not tried again.
  DeviceTransport* device_transport(Device device);
  /// Why device_transport() last gave null.
  const std::string& nccl_obstacle() const { return nccl_obstacle_; }
  /// Collective. See use_nccl().
  void adopt_nccl(void* communicator, void* stream);
  const DeviceTransport* adopted_transport() const { return is_adopted_ ? nccl_.get() : nullptr; }

 private:
  using Clock = std::chrono::steady_clock;

  /// The parent or a child.
  struct Neighbour {
    int rank = 0;
    /// Of the present round: a child's report, or the parent's answer.
    std::optional<Outcome> outcome;
    Clock::time_point last_heard;
  };

  std::string round(std::string_view phase, const Round& steps) override;
  void transfer_messages(std::string_view phase, ByRank outgoing, ByRank& incoming) override;
  void take_place(TreePlace place);
  std::span<Neighbour> children() { return std::span(neighbours_).subspan(rank() == 0 ? 0 : 1); }
  Outcome do_work(const Round& steps);
  void await_outcomes(std::string_view phase, std::span<const Neighbour> senders);
  Outcome sum_up_subtree(std::string_view phase, const Round& steps, const Outcome& own);
  Outcome ask_parent(std::string_view phase, const Outcome& report);
  void answer_children(const Round& steps, const Outcome& answer);
  [[noreturn]] void fail_round(Outcome failure);
  bool is_interrupted();
  bool take_message();
  void spread_stop(std::string cause, int sender);
  void note_progress();
  void keep_alive();
  void send_heartbeats_if_due();
  void start_deadlines();
  void require_live_peers(std::string_view phase);
  void pause(Backoff& backoff);
  [[noreturn]] void abort_transfer(Transport& transport, const Outcome& cause);
  void abort_nccl();
  void drop_nccl();
  [[noreturn]] void end_job(std::string message);
  void flush(std::string_view phase);
  [[noreturn]] void give_up(std::string_view who, std::string_view phase);

  std::unique_ptr<Channel> channel_;
  GroupSetup setup_;
  TreePlace tree_;
  // The parent, if there is one, and then the children.
  std::vector<Neighbour> neighbours_;
  // From ranks that have moved to the tree of hosts before this one.
  std::deque<Channel::Message> early_messages_;
  bool is_tree_new_ = false;
  ProgressBoard progress_{rank() == 0};
  StallWatch watch_{"rank " + std::to_string(rank())};
  std::any save_cache_;
  std::unique_ptr<DeviceTransport> nccl_;
  bool is_adopted_ = false;
  bool has_aborted_nccl_ = false;
  bool has_nccl_failed_to_start_ = false;
  std::string nccl_obstacle_;
  std::optional<Topology> topology_;
  std::chrono::milliseconds timeout_ = kDefaultTimeout;
  AwakeClock clock_;
  // The heartbeats to the parent, and those to the children.
  struct Heartbeat {
    Clock::time_point last_sent = Clock::now();
    // Whether this rank has made progress since, or has heard that another has.
    bool tells_of_progress = false;
  };
  Heartbeat upward_;
  Heartbeat downward_;
  bool has_heard_of_progress_ = false;
  std::uint8_t depth_ = 0;
  // Set from when a failure ends an outer round until this rank has left that round.
  std::optional<Outcome> outer_failure_;
  // Of the present round.
  bool has_reported_ = false;
  bool cancelled_ = false;
  std::string first_failure_;
  std::function<bool()> is_interrupted_;
  std::optional<Clock::time_point> interrupted_at_;
  std::shared_ptr<Patience> patience_ = std::make_shared<Patience>();
  bool is_abandoned_ = false;
};

}  // namespace shardwright
