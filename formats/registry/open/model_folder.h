#pragma once

#include "formats/common/format.h"

namespace shardwright {

using OpenFileAt = Catalog (*)(const OpenContext& context, const std::string& path);

/// Opens a directory that has an entry point. Throws a FormatError if it holds several checkpoints,
/// or its weights in two files that differ.
Catalog open_model_folder(const OpenContext& context, const Directory& directory, OpenFileAt open);

/// The one checkpoint that was `found` in `directory`. Throws a FormatError if there are more.
const std::string& only_checkpoint(const std::vector<std::string>& found,
                                   const std::string& directory);

}  // namespace shardwright
