#pragma once

#include "runtime/engine/local/engine.h"
#include "runtime/group/communicator.h"

namespace shardwright {

/// Collective. An engine for this rank, which keeps its group informed while it works. With
/// `threads` at 0 it gets the rank's share of the cores.
std::unique_ptr<Engine> start_engine(Communicator& group, Store& files, std::int64_t memory,
                                     int threads, bool verify);
/// Collective. The same with the default options, on the operating system's files.
std::unique_ptr<Engine> start_engine(Communicator& group);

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
