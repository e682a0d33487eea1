#pragma once

#include <set>
#include <string>
#include <vector>

#include <shardwright/report.h>

namespace shardwright {

/// What a rank's pieces call for; or, once combined, what those of any rank do.
struct Needs {
  struct Facts {
    ReadMode mode = ReadMode::automatic;
    bool has_held = false;  ///< A source is in another rank's memory.
    bool has_large_frame = false;
    bool has_gpu = false;           ///< A target is on a GPU.
    bool has_network_file = false;  ///< A file may be on a network file system.
    std::int64_t stripe = 0;
    std::int64_t memory = 0;
  };
  Facts facts;
  /// Files that are needed and cannot be seen.
  std::set<std::string> hidden;

  std::string encode() const;
  static Needs decode(std::string_view encoded);
  /// From each rank's encoded needs. Throws UsageError if their modes differ.
  static std::string combine(std::vector<std::string>& of_ranks);
};

}  // namespace shardwright
