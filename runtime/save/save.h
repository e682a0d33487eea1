#pragma once

#include <functional>

#include <shardwright/checkpoint.h>

#include "formats/io/file_system.h"

namespace shardwright {

/// Collective. save() through a given door; `state` is called once.
SaveReport save_state(FileSystem& files, const std::function<Dict()>& state,
                      const std::string& path, const SaveOptions& options);

/// Collective. convert() through a given door.
SaveReport convert_checkpoint(FileSystem& files, const std::string& source,
                              const std::string& destination, const ConvertOptions& options);

}  // namespace shardwright
