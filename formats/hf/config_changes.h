#pragma once

#include "formats/common/writer.h"

namespace shardwright::hf {

bool is_quantized(const std::string& config);

/// The text of a `config.json` without what dequantising and merging have made untrue of `tensors`.
/// One that `is_from_elsewhere` than the source may be that of a model which was dequantised
/// earlier. Throws UsageError if no configuration can describe the tensors.
std::string config_with_changes(const WriteRequest& request, const std::vector<NamedEntry>& tensors,
                                std::string config, bool is_from_elsewhere);

}  // namespace shardwright::hf
