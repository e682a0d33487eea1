#include "shard/strided_loop.h"

#include <algorithm>
#include <cstring>

namespace shardwright {
namespace {

template <std::size_t Size>
void copy_each(const Axis& axis, const std::byte* source, std::byte* target) {
  for (std::int64_t i = 0; i < axis.extent; ++i) {
    std::memcpy(target + i * axis.target_stride, source + i * axis.source_stride, Size);
  }
}

}  // namespace

void simplify_axes(std::vector<Axis>& axes, std::int64_t source_element,
                   std::int64_t target_element) {
  std::erase_if(axes, [](const Axis& axis) { return axis.extent == 1; });
  std::sort(axes.begin(), axes.end(), [](const Axis& a, const Axis& b) {
    return std::tie(a.source_stride, a.target_stride) > std::tie(b.source_stride, b.target_stride);
  });
  for (std::size_t d = axes.size(); d-- > 1;) {
    Axis& outer = axes[d - 1];
    const Axis inner = axes[d];
    if (outer.source_stride == inner.source_stride * inner.extent &&
        outer.target_stride == inner.target_stride * inner.extent) {
      outer = {outer.extent * inner.extent, inner.source_stride, inner.target_stride};
      axes.erase(axes.begin() + static_cast<std::ptrdiff_t>(d));
    }
  }
  if (axes.empty()) axes.push_back({1, source_element, target_element});
}

std::int64_t source_span(std::span<const Axis> axes, std::int64_t source_element) {
  std::int64_t span = source_element;
  for (const Axis& axis : axes) span += (axis.extent - 1) * axis.source_stride;
  return span;
}

std::int64_t element_count(std::span<const Axis> axes) {
  std::int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.extent;
  return count;
}

void copy_strided(const Axis& axis, std::int64_t element, const std::byte* source,
                  std::byte* target) {
  if (axis.source_stride == element && axis.target_stride == element) {
    std::memcpy(target, source, axis.extent * element);
    return;
  }
  switch (element) {
    case 1:
      return copy_each<1>(axis, source, target);
    case 2:
      return copy_each<2>(axis, source, target);
    case 4:
      return copy_each<4>(axis, source, target);
    case 8:
      return copy_each<8>(axis, source, target);
    default:
      return copy_each<16>(axis, source, target);
  }
}

}  // namespace shardwright
