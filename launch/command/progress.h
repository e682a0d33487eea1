#pragma once

#include <string_view>

#include "runtime/group/waiting/progress.h"

namespace shardwright::command {

/// What draws on the standard error for `--progress STYLE`; empty for "none".
ProgressBoard::Display make_progress_display(std::string_view style);

}  // namespace shardwright::command
