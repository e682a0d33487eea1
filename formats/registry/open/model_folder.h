#pragma once

#include <functional>

#include "formats/store/store.h"
#include "shard/catalog.h"

namespace shardwright {

using OpenFileAt = std::function<Catalog(const std::string& path)>;

/// Opens a directory in which checkpoint_names() finds something among its `names`. Throws a
/// FormatError if it holds several checkpoints, or its weights in two files that differ.
Catalog open_model_folder(Store& files, const std::string& directory,
                          const std::vector<std::string>& names, const OpenFileAt& open);

}  // namespace shardwright
