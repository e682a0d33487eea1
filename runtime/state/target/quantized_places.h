#pragma once

#include "runtime/state/target/matching.h"

namespace shardwright {

/// Dequantises the catalog's weights for which the target has no place as they are stored, and
/// notes that in the catalog's warnings. A module with a load hook gets what is stored, since the
/// hook may apply the scales itself.
void dequantize_for(const Target& target, Catalog& catalog, const PolicyRules& policy,
                    ReadConfig read_config);

}  // namespace shardwright
