#pragma once

#include <string>
#include <vector>

#include "formats/store/store.h"

namespace shardwright {

/// Throws unless a run may start afresh in `folder`, which has `names` and no step among them. It
/// may not beside checkpoints, unless `init_from` shows that the user knows of them.
void require_first_start(Store& files, const std::string& folder,
                         const std::vector<std::string>& names, const std::string& init_from);

}  // namespace shardwright
