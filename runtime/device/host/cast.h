#pragma once

#include <cstddef>
#include <string>

#include <shardwright/dtype.h>

#include "shard/piece.h"

namespace shardwright {

/// Thrown for a value that would lose more than its cast allows. It is no Error yet, since only a
/// caller that has the piece knows the tensor's name.
struct CastRefusal {
  std::string value;
  DType to;
  bool is_out_of_range;

  /// Throws the MismatchError that the user sees.
  [[noreturn]] void raise_for(std::string_view tensor) const;
};

/// Converts `count` adjacent elements, at any alignment, as PyTorch does on the CPU, and throws a
/// CastRefusal for one that loses more than `loss`. Requires two different dtypes that can_cast(),
/// and ranges that do not overlap.
void cast_elements(DType from, const std::byte* source, DType to, std::byte* target,
                   std::int64_t count, CastLoss loss = CastLoss::rounding);

}  // namespace shardwright
