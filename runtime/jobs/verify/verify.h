#pragma once

// runtime/jobs/verify/ reads every stored byte of a checkpoint once, and lists what is damaged.

#include <shardwright/audit.h>

#include "formats/store/stores.h"

namespace shardwright {

/// Collective. verify(), through given stores.
VerifyReport verify_checkpoint(Stores stores, const std::string& path,
                               const VerifyOptions& options);

}  // namespace shardwright
