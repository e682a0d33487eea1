#pragma once

#include "runtime/names/policy/flat_tree.h"

namespace shardwright {

/// After a rule has marked its leaves, marks each optimizer's state to move or go with its
/// parameter, and renews the groups' lists. State that cannot follow gets a defect that says why,
/// so that it is refused only by those who want it. `rule` must last until rebuild().
void follow_parameters(FlatTree& tree, const Catalog& catalog, const std::string& rule);

}  // namespace shardwright
