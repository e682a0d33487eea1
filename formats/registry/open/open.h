#pragma once

#include <string>

#include "formats/store/store.h"
#include "shard/catalog.h"

namespace shardwright {

/// Recognises the file or directory at `path` by its content and reads its catalog. Payload is read
/// only to tell whether copies of a tensor are equal.
/// A path that does not exist may be a pattern of the shell, for per-rank files.
/// Throws IoError or FormatError, naming the file and the cause.
Catalog open_checkpoint(Store& files, const std::string& path);

}  // namespace shardwright
