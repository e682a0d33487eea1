#pragma once

#include <span>
#include <vector>

#include "shard/piece.h"

// Working with the nested loops of a strided copy.
namespace shardwright {

/// Reorders loops so that the source advances in order, and merges those that form one run on both
/// sides. Leaves at least one axis.
void simplify_axes(std::vector<Axis>& axes, std::int64_t source_element,
                   std::int64_t target_element);

/// Bytes from the first source element to the end of the last.
std::int64_t source_span(std::span<const Axis> axes, std::int64_t source_element);
std::int64_t element_count(std::span<const Axis> axes);

/// Calls `run(source, target)` at every index of `axes`; once if there are none.
template <class Run>
void for_each_index(std::span<const Axis> axes, const std::byte* source, std::byte* target,
                    const Run& run) {
  if (axes.empty()) {
    run(source, target);
    return;
  }
  const Axis& axis = axes.front();
  for (std::int64_t i = 0; i < axis.extent; ++i) {
    const std::byte* from = source + i * axis.source_stride;
    std::byte* to = target + i * axis.target_stride;
    if (axes.size() == 1) {
      run(from, to);
    } else {
      for_each_index(axes.subspan(1), from, to, run);
    }
  }
}

/// Copies elements of `element` bytes along one axis.
void copy_strided(const Axis& axis, std::int64_t element, const std::byte* source,
                  std::byte* target);

}  // namespace shardwright
