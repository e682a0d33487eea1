#pragma once

#include "runtime/profile/rank_report.h"

namespace shardwright::profile {

struct ReportFile {
  const char* name;
  std::string text;
};

/// ASCII only. Bytes that are not UTF-8 are replaced.
std::string json_text(const Json& json, int indent = -1);
/// The page, the summary, the flame graphs and the folded stacks, for some ranks' reports.
std::vector<ReportFile> report_files(Json ranks);

}  // namespace shardwright::profile
