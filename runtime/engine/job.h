#pragma once

// runtime/engine/ moves all payload: from files or other ranks' memory, into memory or a consumer
// such as a file being written. It may use shard/, formats/, device/ and group/.
//
// Start with Job, below. It is the one driver of reads. It decides which rank reads what, and has
// two helpers do the rest: local/ runs a plan on one rank's threads, and exchange/ passes bytes
// between ranks.

#include <chrono>
#include <functional>
#include <map>
#include <set>

#include <shardwright/checkpoint.h>

#include "formats/store/stores.h"
#include "runtime/engine/exchange/exchange.h"
#include "runtime/engine/exchange/order.h"
#include "runtime/engine/local/engine.h"
#include "runtime/group/communicator.h"

namespace shardwright {

/// As in LoadOptions.
struct JobOptions {
  std::int64_t memory = 0;
  int threads = 0;
  bool verify = true;
  ReadMode read = ReadMode::automatic;
  /// Those that the job is going to read or write, as they were given. They decide the default
  /// memory.
  std::vector<std::string> paths;
};

/// What some ranks have read: their costs, and their parts of checksums that span ranks.
struct ReadAccount {
  /// As in LoadReport.
  RankCost total;
  /// By rank, where they are wanted.
  std::vector<RankCost> costs;
  Ledger::Ranges sums;

  static void merge(ReadAccount& into, ReadAccount&& later);

  // The rest is for the account of all ranks, in this order.

  /// Joins the checksums, and keeps the parts that do not join up. A wrong sum is added to
  /// `faults`, or thrown if that is null.
  void settle(std::set<std::string>* faults = nullptr);
  /// What Job::sum_missing() should read so that more of them do. Counts those bytes as read.
  Ledger::Ranges order_missing_sums();
  /// Counts the parts that are left as unverified. Returns their bytes, for the ranks that have
  /// any.
  std::map<int, std::int64_t> count_unverified();
};

/// What one load, save, conversion, diff or verification works with on one rank: its group, its
/// stores and its engine. For one thread at a time. The group must outlive it.
class Job {
 public:
  /// Collective.
  explicit Job(Communicator& group, Stores stores = {}, const JobOptions& options = {});

  Communicator& group() { return group_; }
  /// With the job's ListingCache.
  const Stores& stores() const { return stores_; }
  Engine& engine() { return *engine_; }

  /// The files from which catalogs were read. The engine refuses one that has changed since.
  FileVersions versions;
  /// Whether all ranks have opened one URL together.
  bool reads_remotely = false;
  /// Whether the hosts' copies of a file must be compared. Set it to false only if every byte has a
  /// checksum that ties it to its checkpoint, and damage in one copy is not to spoil the others.
  bool compares_copies = true;
  /// Whether the consumers of a stream may wait for slow storage, and so should run many at once.
  bool consumers_may_wait = true;
  /// Whether the ranks may find different files at one path, or have bytes to fetch for each other.
  bool may_see_copies() const;
  /// Turns a piece of a shard that this rank holds into a piece of its memory.
  std::function<void(Piece&)> find_held;

  // Filling memory. A piece's source may be a file that this rank sees, a file that only others
  // see, or another rank's memory.

  /// Collective. Plans the pieces that `collect` gives, and checks that their files are there and
  /// long enough. Touches no target.
  ExchangePlan prepare(const std::function<std::vector<Piece>()>& collect);
  /// Collective. Calls `after_step` whenever this rank has finished a step. Shows its progress.
  void run(
      const ExchangePlan& plan, const std::function<void()>& after_step = [] {});
  /// Fills pieces at once, with no other rank, and so only from what this one can reach itself.
  void fetch_alone(std::vector<Piece> pieces);
  /// Fills pieces at once, with the other ranks' help. Within one round, each rank may call this
  /// any number of times, and must then call serve_others().
  void fetch_on_demand(std::vector<Piece> pieces);
  /// Takes part in other ranks' fetch_on_demand(), until all ranks have come here.
  void serve_others();

  // Streaming, from the same sources.

  /// Reads each batch of a source, and calls its consumer.
  using Stream = std::function<void(const BatchSource&)>;
  /// Passes each of some sources to its argument.
  using Sources = std::function<void(const Stream&)>;

  /// Collective. Streams one source on each rank. Call it inside a round, since a consumer may fail
  /// on one rank alone.
  void stream(const BatchSource& next);
  /// The same for a `body` that streams any number of sources. `sources` must give the same boxes
  /// beforehand, so that the ranks can plan; their consumers are not called.
  void with_streams(const Sources& sources, const std::function<void(const Stream&)>& body);
  /// Within that body: whether a failed read fails on every rank, and so ends the stream for all.
  bool is_in_lockstep() const { return is_in_lockstep_; }

  // The end.

  /// Ends this rank's reading. `shares_all_sums` also passes on the sums that this rank has
  /// settled, which can settle what others read again; it suits jobs that split the reading.
  ReadAccount finish_reading(bool shares_all_sums = false);
  /// After that: returns this rank's share of some segments, with their sums.
  Ledger::Ranges sum_missing(Ledger::Ranges missing);
  /// Collective. Ends the reading on all ranks, and gives LoadReport::ranks. Throws if a checksum
  /// that spans ranks is wrong.
  std::vector<RankCost> join_costs(double seconds = 0);
  /// After that: LoadReport::total.
  const RankCost& total_cost() const { return total_cost_; }
  /// Sets what the report says of the way that the bytes took, and its `own` and `total`.
  void describe(LoadReport& report) const;

 private:
  ExchangePlan plan_reads(const std::function<std::vector<Piece>()>& collect,
                          bool may_compare_copies);
  void compare_copies(const std::vector<Piece>& pieces);
  void run_steps(const ExchangePlan& plan, const std::function<void()>& after_step);
  void release_peers();
  bool fetch_if_anyone_asks(bool asks, std::vector<Piece> pieces);
  /// If not, `frames` gets the large frames that the sources will read.
  bool needs_lockstep(const Sources& sources, std::vector<Source>& frames);
  void stream_in_lockstep(const BatchSource& next);
  void compute_in_lockstep(const std::vector<Piece>& pieces);
  void note_files(const std::vector<Piece>& pieces);
  void resolve_own(std::vector<Piece>& pieces) const;

  Communicator& group_;
  Stores stores_;
  ReadMode mode_;
  std::unique_ptr<Engine> engine_;
  OrderReader reader_{versions};
  bool has_shared_ = false;
  std::array<bool, 2> has_used_{};  // MPI and NCCL, on any rank.
  std::string nccl_obstacle_;
  std::int64_t bytes_sent_ = 0;
  std::int64_t bytes_received_ = 0;
  RankCost own_cost_;
  RankCost total_cost_;
  bool is_in_lockstep_ = false;
  bool streams_computed_ = false;
  // The files whose copies on different hosts are still to be compared, by path. That includes
  // those that were read for a hook, before there was a plan.
  std::map<std::string, Source> files_to_compare_;
};

class Stopwatch {
 public:
  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace shardwright
