#pragma once

#include <memory>

#include <shardwright/value.h>

#include "formats/common/pickle/tree_builder.h"
#include "formats/torch/container.h"

namespace shardwright::torch_save {

/// The object that was saved, with a StoredTensor in `file` for each tensor and a state dict for
/// each module. `depth` is the level at which it will hang in the catalog. Throws Malformed.
Value build_state_tree(const Container& container, const std::shared_ptr<const SourceFile>& file,
                       pickle::CopyBudget& budget, int depth = 0);

}  // namespace shardwright::torch_save
