#pragma once

#include <span>

#include "shard/computation.h"

namespace shardwright {

/// One run of a computation's kernel. All memory is on the host, row-major, and does not overlap.
struct KernelCall {
  const Computation* computation = nullptr;
  Box box;
  /// The elements of Computation::input_boxes().
  std::vector<const std::byte*> inputs;
  std::byte* result = nullptr;
  DType dtype = DType::float32;
  CastLoss loss = CastLoss::rounding;
};

/// Gives the same bits on every processor. Throws a CastRefusal for a result that loses more in its
/// dtype than the call allows.
void run_kernel(const KernelCall& call);

}  // namespace shardwright
