#pragma once

#include <chrono>
#include <vector>

#include "testing/messages.h"

namespace shardwright::kit {

using Clock = std::chrono::steady_clock;

/// Prints why, and ends every rank.
[[noreturn]] void end_job(Channel& channel, const std::string& reason);

/// Rank 0's part: prints all ranks' findings, lets the ranks go on once all have arrived, and
/// otherwise finds out where they are and ends the job.
class Referee {
 public:
  /// A referee that is `patient` never ends the job for taking too long.
  Referee(Channel& channel, bool patient);

  void take(int sender, Message message);
  /// Acts on the time. `activity` is what the ranks are running.
  void tick(const std::string& activity, Clock::time_point deadline);

 private:
  struct Finding {
    Severity severity;
    std::string text;
    std::vector<int> ranks;
  };

  void add_finding(int sender, Message message);
  void print_findings();
  void conclude();
  void ask_where(std::string reason);
  [[noreturn]] void give_up();

  Channel& channel_;
  const bool patient_;
  // All since the last verdict.
  std::vector<std::string> arrivals_;  // By rank; empty until it has arrived.
  std::vector<Finding> unprinted_;
  Clock::time_point print_at_;
  Message verdict_{Message::Kind::verdict};
  std::optional<int> first_to_bail_out_;
  Clock::time_point bailed_out_at_;
  // Once time is up.
  std::string reason_;
  Clock::time_point asked_at_;
  std::vector<std::string> answers_;
};

}  // namespace shardwright::kit
