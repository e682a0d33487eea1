#pragma once

// runtime/jobs/convert/ opens a checkpoint, lets the policy rename and reshape its catalog, and
// writes that catalog as a save would. No tensor is ever whole in memory. It may use the jobs that
// open, load and write. Start with convert_checkpoint().

#include <shardwright/checkpoint.h>

#include "formats/store/stores.h"

namespace shardwright {

/// Collective. convert() through given stores.
SaveReport convert_checkpoint(Stores stores, const std::string& source,
                              const std::string& destination, const ConvertOptions& options);

}  // namespace shardwright
