#pragma once

#include <string>
#include <vector>

#include "formats/store/store.h"

// Finds the checkpoints that any tool may have left in a folder, also in formats that cannot be
// read here. Logs, configs, pictures and data sets in folders of their own are no checkpoints.
namespace shardwright {

/// The names in `folder` that are checkpoints, or lead to some.
std::vector<std::string> checkpoints_in(Store& files, const std::string& folder);

/// Whether a directory that is named as a step holds more than logs and the like.
bool holds_saved_state(Store& files, const std::string& step);

/// Whether a path is named as training names its saves: "checkpoint-500", "epoch=3.pt", "last".
bool is_named_as_progress(const std::string& path);

}  // namespace shardwright
