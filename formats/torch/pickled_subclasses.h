#pragma once

#include <optional>

#include <shardwright/value.h>

#include "formats/common/pickle/graph.h"
#include "shard/entry.h"

namespace shardwright::torch_save {

/// A tensor subclass that torch.save has pickled, as the dict of parts that shard/subclasses.h
/// describes. `whole` has its shape and dtype. Nothing if `attributes` has no tensors, or has some
/// within other values.
std::optional<Dict> as_parts(pickle::Global type, const Entry& whole, const Dict& attributes);

}  // namespace shardwright::torch_save
