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

#include <shardwright/checkpoint.h>

#include "formats/store/stores.h"
#include "runtime/engine/exchange/exchange.h"
#include "runtime/engine/exchange/order.h"
#include "runtime/engine/local/engine.h"
#include "runtime/group/communicator.h"

namespace shardwright {

/// As in LoadOptions.
struct JobOptions {
  std::int64_t memory = kDefaultMemory;
  int threads = 0;
  bool verify = true;
  ReadMode read = ReadMode::automatic;
};

/// What one load, save, conversion, diff or verification works with on one rank: its group, its
/// stores and its engine. For one thread at a time. The group must outlive it.
class Job {
 public:
  /// Collective.
  explicit Job(Communicator& group, Stores stores = {}, const JobOptions& options = {});

  Communicator& group() { return group_; }
  Stores stores() const { return stores_; }
  Engine& engine() { return *engine_; }

  /// The files from which catalogs were read. The engine refuses one that has changed since.
  FileVersions versions;
  /// Turns a piece of a shard that this rank holds into a piece of its memory.
  std::function<void(Piece&)> find_held;

  // Filling memory. A piece's source may be a file that this rank sees, a file that only others
  // see, or another rank's memory.

  /// Collective. Plans the pieces that `collect` gives, and checks that their files are there and
  /// long enough. Touches no target.
  ExchangePlan prepare(const std::function<std::vector<Piece>()>& collect);
  /// Collective. Calls `after_step` whenever this rank has finished a step.
  void run(
      const ExchangePlan& plan, const std::function<void()>& after_step = [] {});
  /// Fills pieces at once, with no other rank, and so only from what this one can reach itself.
  void fetch_alone(std::vector<Piece> pieces);
  /// Fills pieces at once, with the other ranks' help. Within one round, each rank may call this
  /// any number of times, and must then call serve_others().
  void fetch_on_demand(std::vector<Piece> pieces);
  /// Takes part in other ranks' fetch_on_demand(), until all ranks have come here.
  void serve_others();

  /// Sets what the report says of the way that the bytes took.
  void describe(LoadReport& report) const;
  /// Only the bytes sent and received are set.
  RankCost traffic() const { return traffic_; }

 private:
  ExchangePlan plan_reads(const std::function<std::vector<Piece>()>& collect, bool compares_copies);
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
  RankCost traffic_;
  // A piece of each file that has been read ahead of the plan, by its path.
  std::map<std::string, Piece> read_early_;
};

/// Ends a rank's reading, and gives what total_costs() needs of it. `known` has what the
/// engine cannot tell: the time and the traffic. `shares_all_sums` also passes on those that this
/// rank has settled, which can settle what others read again; it suits jobs that split the reading.
std::string finish_reading(Engine& engine, RankCost known = {}, bool shares_all_sums = false);
/// Joins the checksums that ranks read in parts, throwing if one is wrong, and gives each rank's
/// final cost.
std::vector<RankCost> total_costs(const std::vector<std::string>& finished);
/// The same in the caller's ledger, which may list its faults.
std::vector<RankCost> total_costs(const std::vector<std::string>& finished, Ledger& ledger);

/// Collective. Those two, as a round.
std::vector<RankCost> join_costs(Communicator& group, Engine& engine, RankCost known = {});

class Stopwatch {
 public:
  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace shardwright
