#pragma once

#include <map>

#include <nlohmann/json_fwd.hpp>

#include "runtime/profile/recording.h"

namespace shardwright::profile {

struct RankReport;

/// What torchrun, mpirun or srun says; or rank 0 of 1.
Seat seat_from_launcher();

/// Where the ranks' reports meet. Each rank leaves a file, and joins those that are there. So a
/// rank that has failed, or is about to be killed, depends on no other.
class ReportFolder {
 public:
  ReportFolder(const std::string& path, Seat seat);

  /// Makes the folder, and removes this rank's report of an earlier run.
  void prepare() const;
  /// Rank 0 prints the verdict, and so does a rank that has crossed its limit.
  void publish(const RankReport& report) const;

 private:
  /// The version of each rank's file.
  using Listing = std::map<int, std::uint64_t>;
  /// What a rank waits a little for before it joins the files anyway. The last implies the lock.
  enum class Patience { none, for_lock, for_ranks };

  std::string rank_path(int rank) const;
  void replace_file(const std::string& path, std::string_view text) const;
  Listing list_ranks() const;
  /// Returns the reports that it joined.
  nlohmann::json join_ranks(Patience patience) const;

  std::string path_;
  Seat seat_;
};

}  // namespace shardwright::profile
