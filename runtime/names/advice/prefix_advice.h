#pragma once

#include <string>
#include <vector>

#include "runtime/names/advice/mismatch.h"

namespace shardwright {

/// If all the missing names are in the checkpoint under another prefix, lines that say so and give
/// the policy that would find them. `saved` lists the names in `catalog`.
std::vector<std::string> advise_on_prefix(const Mismatch& mismatch, const Catalog& catalog,
                                          const std::vector<DescribedName>& saved);

}  // namespace shardwright
