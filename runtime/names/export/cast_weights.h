#pragma once

#include <shardwright/value.h>

namespace shardwright {

/// Casts the floating-point weights of a catalog's tree. Scalars, optimizer state, per-rank state,
/// and float8 tensors with their scales stay as they are.
void cast_weights(Value& root, DType dtype);

}  // namespace shardwright
