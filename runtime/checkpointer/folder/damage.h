#pragma once

#include <string>

#include <shardwright/error.h>

#include "formats/store/store.h"

namespace shardwright {

/// Whether the step at `path`, whose load failed with `error`, is known to be damaged for good.
/// One that cannot be reached for now is not, nor is one that only this release cannot read.
bool is_proven_damage(Store& files, const std::string& path, const Error& error);
/// Whether the step is empty, or is a native one whose index is unsound or lists a file that is
/// missing or too short. It reads no payload.
bool is_plainly_damaged(Store& files, const std::string& path);

}  // namespace shardwright
