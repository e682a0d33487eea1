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
  /// For a low-rank update whose right half is part of a wider matrix: the elements in a row of
  /// that.
  std::int64_t right_pitch = 0;
};

/// Gives the same bits on every processor. Throws a CastRefusal for a result that loses more in its
/// dtype than the call allows.
void run_kernel(const KernelCall& call);

}  // namespace shardwright
