#pragma once

#include <optional>
#include <string>

#include <shardwright/error.h>

#include "formats/store/store.h"

namespace shardwright {

/// Whether the step at `path`, whose load failed with `error`, is known to be damaged for good.
/// One that cannot be reached for now is not, nor is one that only this release cannot read.
bool is_proven_damage(Store& files, const std::string& path, const Error& error);
/// The id of a native step whose index is sound, and whose files are all there and long enough.
/// Like the next, it reads no payload.
std::optional<std::uint64_t> id_of_whole_step(Store& files, const std::string& path);
/// Whether the step is empty, or is a native one that has no such id.
bool is_plainly_damaged(Store& files, const std::string& path);

}  // namespace shardwright
