#pragma once

#include "runtime/engine/engine.h"
#include "runtime/group/communicator.h"

namespace shardwright {

/// Collective. An engine for this rank, which keeps its group informed while it works. With
/// `threads` at 0 it gets the rank's share of the cores.
std::unique_ptr<Engine> start_engine(Communicator& group, FileSystem& files, std::int64_t memory,
                                     int threads, bool verify);

/// Ends a rank's reading, and gives what total_costs() needs of it.
std::string finish_reading(Engine& engine, double seconds);
/// Joins the checksums that ranks read in parts, throwing if one is wrong, and gives each rank's
/// final cost.
std::vector<RankCost> total_costs(const std::vector<std::string>& finished);

class Stopwatch {
 public:
  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace shardwright
