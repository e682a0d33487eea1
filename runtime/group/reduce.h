#pragma once

#include <shardwright/group.h>

namespace shardwright {

/// Collective. As Group::all_reduce(), but gives the mean, of float32 or float64.
void average(const Group& group, const Tensor& tensor);

}  // namespace shardwright
