#pragma once

// Runs the real Communicator on thousands of ranks in one process. Each rank is a thread, and its
// channel passes messages through memory and counts them. As with MPI, a transfer ends only once
// its counterpart has begun.

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <shardwright/group.h>

namespace shardwright::test {

struct Simulation {
  int ranks = 1;
  int fan_out = 8;
  /// The number of a rank's host.
  std::function<int(int rank)> host_of = [](int) { return 0; };
  /// Whether only a few ranks run at a time, and the others sleep until a message comes. That lets
  /// thousands fit in one process, but none may wait for another except through the group, and no
  /// timeout runs out.
  bool takes_turns = false;
  /// Called on a rank's thread before each message or batch of transfers that it starts.
  std::function<void(int rank)> before_sending;
};

/// What one rank has sent and received, taken together.
struct Traffic {
  std::int64_t messages = 0;
  std::int64_t bytes = 0;
  std::int64_t peers = 0;
};

struct SimulationResult {
  /// The largest of each count, over all ranks.
  Traffic busiest;
  /// By rank, what it threw; or empty.
  std::vector<std::string> errors;
  /// The message of the first rank that ended the job, if one did.
  std::string ending;
};

SimulationResult simulate(const Simulation& simulation,
                          const std::function<void(const Group&)>& body);

/// On a simulated rank: does nothing more until the job is ended, and then throws.
[[noreturn]] void fall_silent();

}  // namespace shardwright::test
