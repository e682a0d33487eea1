#pragma once

#include <array>
#include <functional>
#include <optional>

#include <nlohmann/json.hpp>

#include "runtime/profile/record/process_memory.h"
#include "runtime/profile/record/tracker.h"

// Turns what a scope recorded into a report, in two stages.
//
// 1. Each rank calls rank_report(). It finds the growth (growth.h), names the stacks (symbols.h)
//    and picks the line to blame (blame.h). The result is JSON, which needs the process no longer.
// 2. The ranks' reports meet in a folder (report_folder.h). From an array of them, verdict() and
//    write_report_files() make what the user reads.
namespace shardwright::profile {

using Json = nlohmann::json;

/// All that a scope has seen on one rank.
struct Recording {
  ScopeOptions options;
  ProcessMemory before;
  Timeline timeline;
  SiteTotals totals;
  std::optional<double> limit_crossed_at;
};

struct RankReport {
  MemoryUse use;
  /// A rank's item in summary.json, and under "detail" what only the graphs need:
  /// - "timeline", a column of numbers for each level;
  /// - "frames", a list of [text, kind], which starts with those for all stacks and for the rank;
  /// - "stacks", for each measure a list of [bytes, [frame number, ...]], outermost frame first.
  Json json;
};

/// The code that the stacks lie in must still be loaded.
RankReport rank_report(const Recording& recording, JobRank place, Ending ending);

/// A sentence each on the peak, on growth, and on the kernel's counts.
std::array<std::string, 3> verdict(const Json& ranks);

/// Gives `write` the page, the summary, the flame graphs and the folded stacks.
void write_report_files(Json ranks,
                        const std::function<void(const char* name, std::string_view text)>& write);

/// ASCII only. Bytes that are not UTF-8 are replaced.
inline std::string json_text(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', true, Json::error_handler_t::replace) + "\n";
}

inline std::int64_t number_at(const Json& object, const char* field) { return object.at(field); }

}  // namespace shardwright::profile
