#pragma once

// runtime/jobs/average/ opens several checkpoints as a conversion opens one, makes a catalog of
// their means, and has the conversion write that. Start with average_checkpoints().

#include <shardwright/checkpoint.h>

#include "formats/store/stores.h"

namespace shardwright {

/// Collective. average() through given stores.
SaveReport average_checkpoints(Stores stores, std::vector<std::string> sources,
                               const std::string& destination, const AverageOptions& options);

}  // namespace shardwright
