#pragma once

#include <string>

#include "formats/store/store.h"

namespace shardwright {

/// For a write that names no format. Throws a UsageError if it would make a native directory under
/// a name, such as "model.gguf", that promises a file of another format.
void refuse_misleading_name(Store& files, const std::string& path);

}  // namespace shardwright
