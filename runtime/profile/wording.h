#pragma once

#include <array>

#include "runtime/profile/rank_report.h"

namespace shardwright::profile {

/// "train (loop.py:31)"
std::string frame_text(const Frame& frame);
/// A sentence each on the peak, on growth, and on the kernel's counts, for the ranks' reports.
std::array<std::string, 3> verdict(const Json& ranks);

}  // namespace shardwright::profile
