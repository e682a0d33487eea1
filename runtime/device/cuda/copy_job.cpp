#include "runtime/device/cuda/copy_job.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "runtime/device/host/scalar_cast.h"

namespace shardwright::cuda {
namespace {

constexpr std::int64_t kWidestWord = 16;

/// An element as `count` real numbers.
struct Numbers {
  DType type;
  int count;
  int size;
  bool has_sign_bit;
};

// A module cannot call the library's own table of dtypes.
Numbers numbers_of(DType dtype) {
  switch (dtype) {
    case DType::complex32:
      return {DType::float16, 2, 2, true};
    case DType::bcomplex32:
      return {DType::bfloat16, 2, 2, true};
    case DType::complex64:
      return {DType::float32, 2, 4, true};
    case DType::complex128:
      return {DType::float64, 2, 8, true};
    case DType::bits16:
      return {dtype, 1, 2, false};
    case DType::float4_e2m1fn_x2:
    case DType::bits8:
    case DType::bits1x8:
    case DType::bits2x4:
    case DType::bits4x2:
      return {dtype, 1, 1, false};
    default:
      return with_type(dtype, [dtype]<class T>(T) {
        return Numbers{dtype, 1, sizeof(T), !std::is_integral_v<T> && !std::is_same_v<T, Boolean>};
      });
  }
}

/// The largest power of two that divides `size` and every address on one side.
int alignment(const std::byte* start, std::span<const Axis> axes, std::int64_t Axis::*stride,
              std::int64_t size) {
  std::uint64_t bits = reinterpret_cast<std::uintptr_t>(start) | size | kWidestWord;
  for (const Axis& axis : axes) bits |= axis.*stride;
  return 1 << std::countr_zero(bits);
}

/// Innermost first, so that neighbouring threads write neighbouring bytes, and with no axis that
/// only continues another.
std::vector<Axis> in_target_order(std::span<const Axis> axes) {
  std::vector<Axis> sorted(axes.rbegin(), axes.rend());
  std::erase_if(sorted, [](const Axis& axis) { return axis.extent == 1; });
  std::ranges::stable_sort(sorted, {}, &Axis::target_stride);
  std::vector<Axis> merged;
  for (const Axis& axis : sorted) {
    if (!merged.empty() &&
        axis.source_stride == merged.back().extent * merged.back().source_stride &&
        axis.target_stride == merged.back().extent * merged.back().target_stride) {
      merged.back().extent *= axis.extent;
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

void cut_into_words(CopyJob& job, std::vector<Axis>& axes, std::int64_t element) {
  std::int64_t row = element;
  if (!axes.empty() && axes[0].source_stride == element && axes[0].target_stride == element) {
    row *= axes[0].extent;
    axes.erase(axes.begin());
  }
  const int word = std::min(alignment(job.source, axes, &Axis::source_stride, row),
                            alignment(job.target, axes, &Axis::target_stride, row));
  job.source_word = job.target_word = word;
  if (row != word || axes.empty()) axes.insert(axes.begin(), {row / word, word, word});
}

void describe_conversion(CopyJob& job, std::span<const Axis> axes, const Conversion& conversion) {
  const Numbers stored = numbers_of(conversion.stored());
  job.converts = true;
  job.numbers = stored.count;
  job.source_size = stored.size;
  job.target_size = numbers_of(conversion.result()).size;
  job.has_sign_bit = stored.has_sign_bit;
  job.ops = conversion.ops;
  job.source_word = alignment(job.source, axes, &Axis::source_stride, job.source_size);
  job.target_word = alignment(job.target, axes, &Axis::target_stride, job.target_size);
  for (const DType dtype : conversion.dtypes()) {
    const DType type = job.types[job.type_count++] = numbers_of(dtype).type;
    // Throws here for what the kernel could only trap on.
    if (conversion.dtypes().size() > 1) with_type(type, [](auto) {});
  }
}

}  // namespace

CopyJob make_copy_job(std::span<const Axis> axes, const Conversion& conversion,
                      const std::byte* source, std::byte* target) {
  CopyJob job{.source = source, .target = target, .units = 1};
  std::vector<Axis> loops = in_target_order(axes);
  if (conversion.is_identity()) {
    const Numbers element = numbers_of(conversion.stored());
    cut_into_words(job, loops, std::int64_t{element.count} * element.size);
  } else {
    if (loops.empty()) loops.emplace_back();
    describe_conversion(job, loops, conversion);
  }
  if (loops.size() > CopyJob::kMostAxes) throw UsageError("a copy on a GPU has too many axes");
  for (const Axis& axis : loops) {
    job.axes[job.axis_count++] = axis;
    job.units *= axis.extent;
  }
  return job;
}

}  // namespace shardwright::cuda
