#include "runtime/device/host/copy.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "runtime/device/host/cast.h"
#include "runtime/device/host/cpu.h"
#include "runtime/device/host/transpose.h"
#include "shard/dtype_traits.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

constexpr std::int64_t kCacheLine = 64;
// Shorter runs, unless aligned, would mostly write partial lines, which streaming makes slower.
constexpr std::int64_t kLeastStreamedRun = 512;
constexpr std::int64_t kBatchBytes = 8192;

struct Manner {
  bool is_streaming;
  std::int64_t next_step;
};

SHARDWRIGHT_AVX2 void stream_bytes(const std::byte* source, std::byte* target, std::int64_t size,
                                   std::int64_t next_step) {
  std::int64_t done = 0;
#if defined(__x86_64__)
  done = static_cast<std::int64_t>((0 - reinterpret_cast<std::uintptr_t>(target)) % kCacheLine);
  if (done > 0) std::memcpy(target, source, done);
  for (; done + kCacheLine <= size; done += kCacheLine) {
    const auto* from = reinterpret_cast<const __m256i*>(source + done);
    auto* to = reinterpret_cast<__m256i*>(target + done);
    prefetch_next_step(source + done, next_step);
    _mm256_stream_si256(to, _mm256_loadu_si256(from));
    _mm256_stream_si256(to + 1, _mm256_loadu_si256(from + 1));
  }
#endif
  if (done < size) std::memcpy(target + done, source + done, size - done);
}

void copy_run(const Axis& run, std::int64_t element, const std::byte* source, std::byte* target,
              Manner manner) {
  const std::int64_t size = run.extent * element;
  const bool is_whole_lines = (reinterpret_cast<std::uintptr_t>(target) | size) % kCacheLine == 0;
  if (manner.is_streaming && run.source_stride == element && run.target_stride == element &&
      (size >= kLeastStreamedRun || is_whole_lines)) {
    stream_bytes(source, target, size, manner.next_step);
  } else {
    copy_strided(run, element, source, target);
  }
}

void negate_integer(std::span<std::byte> number) {
  bool carry = true;
  for (std::byte& byte : number) {
    byte = static_cast<std::byte>(std::to_integer<int>(~byte) + (carry ? 1 : 0));
    carry = carry && byte == std::byte{0};
  }
}

void apply_ops(const ElementOps& ops, DType dtype, std::span<std::byte> elements) {
  const auto size = static_cast<std::size_t>(size_of(component_of(dtype)));
  const bool has_sign_bit = is_floating_point(component_of(dtype));
  for (std::size_t i = 0; i * size < elements.size(); ++i) {
    const std::span<std::byte> number = elements.subspan(i * size, size);
    if (ops.byte_swap) std::reverse(number.begin(), number.end());
    const bool conjugated = ops.conjugate && is_complex(dtype) && i % 2 == 1;
    if (conjugated == ops.negate) continue;
    if (has_sign_bit) {
      number.back() ^= std::byte{0x80};
    } else {
      negate_integer(number);
    }
  }
}

// Takes a run through the conversion in batches that stay in the first-level cache.
void convert_run(const Axis& run, const Conversion& conversion, const std::byte* source,
                 std::byte* target, Manner manner) {
  const std::span<const DType> dtypes = conversion.dtypes();
  const std::int64_t stored = size_of(dtypes.front());
  const std::int64_t result = size_of(dtypes.back());
  std::int64_t widest = 1;
  for (const DType dtype : dtypes) widest = std::max(widest, size_of(dtype));
  alignas(kCacheLine) std::array<std::array<std::byte, kBatchBytes>, 2> buffers;

  for (std::int64_t done = 0; done < run.extent; done += kBatchBytes / widest) {
    const std::int64_t count = std::min(kBatchBytes / widest, run.extent - done);
    const std::byte* values = source + done * run.source_stride;
    if (run.source_stride != stored || conversion.ops != ElementOps{}) {
      copy_strided({count, run.source_stride, stored}, stored, values, buffers[0].data());
      if (conversion.ops != ElementOps{}) {
        apply_ops(conversion.ops, dtypes.front(), std::span(buffers[0]).first(count * stored));
      }
      values = buffers[0].data();
    }
    for (std::size_t step = 1; step < dtypes.size(); ++step) {
      cast_elements(dtypes[step - 1], values, dtypes[step], buffers[step % 2].data(), count,
                    conversion.loss(step));
      values = buffers[step % 2].data();
    }
    copy_run({count, result, run.target_stride}, result, values, target + done * run.target_stride,
             manner);
  }
}

void copy_or_convert(const Axis& run, const Conversion& conversion, const std::byte* source,
                     std::byte* target, Manner manner) {
  if (conversion.is_identity()) {
    copy_run(run, size_of(conversion.stored()), source, target, manner);
  } else {
    convert_run(run, conversion, source, target, manner);
  }
}

// `down` is dense in the target, and `across` in the source.
void copy_tiles(const Axis& down, const Axis& across, const Conversion& conversion,
                const std::byte* source, std::byte* target, Manner manner) {
  const std::int64_t element = size_of(conversion.stored());
  alignas(kCacheLine) std::array<std::byte, kTileRowBytes * kTileColumnBytes> tile;
  for (std::int64_t row = 0; row < down.extent; row += kTileColumnBytes / element) {
    const std::int64_t rows = std::min(kTileColumnBytes / element, down.extent - row);
    for (std::int64_t first = 0; first < across.extent; first += kTileRowBytes / element) {
      const std::int64_t columns = std::min(kTileRowBytes / element, across.extent - first);
      transpose_tile(source + row * down.source_stride + first * element, down.source_stride, rows,
                     columns, element, tile.data());
      for (std::int64_t column = 0; column < columns; ++column) {
        copy_or_convert(
            {rows, element, down.target_stride}, conversion, &tile[column * kTileColumnBytes],
            target + row * down.target_stride + (first + column) * across.target_stride, manner);
      }
    }
  }
}

void copy_all(std::span<const Axis> axes, const Axis* transposed, const Conversion& conversion,
              const std::byte* source, std::byte* target, Manner manner) {
  const std::span<const Axis> outer = axes.first(axes.size() - 1);
  if (transposed != nullptr) {
    std::vector<Axis> others(outer.begin(), outer.end());
    others.erase(others.begin() + (transposed - outer.data()));
    for_each_index(others, source, target, [&](const std::byte* from, std::byte* to) {
      copy_tiles(*transposed, axes.back(), conversion, from, to, manner);
    });
  } else {
    for_each_index(outer, source, target, [&](const std::byte* from, std::byte* to) {
      copy_or_convert(axes.back(), conversion, from, to, manner);
    });
  }
}

// How many indices of the outermost axis make a step.
std::int64_t rows_in_a_step(std::span<const Axis> axes, const Axis* transposed,
                            std::int64_t element) {
  if (transposed == axes.data()) return kTileColumnBytes / element;
  const std::int64_t row = std::max<std::int64_t>(element_count(axes.subspan(1)), 1) * element;
  return std::max<std::int64_t>(kCacheStep / row, 1);
}

}  // namespace

void copy_elements(std::span<const Axis> axes, const Conversion& conversion,
                   const std::byte* source, std::byte* target, Caching caching) {
  copy_in_steps(axes, conversion, source, target, caching, nullptr);
}

void copy_in_steps(std::span<const Axis> axes, const Conversion& conversion,
                   const std::byte* source, std::byte* target, Caching caching,
                   const std::function<void(std::int64_t, std::int64_t)>& look,
                   std::int64_t distance_to_next) {
  const Axis outer = axes[0];
  const Axis* transposed = find_transposed_axis(axes, conversion);
  const std::int64_t rows = rows_in_a_step(axes, transposed, size_of(conversion.stored()));
  const bool has_long_runs = axes.back().extent * axes.back().source_stride > 2 * kCacheStep;
  const std::int64_t ahead = has_long_runs && !look ? kCacheStep : rows * outer.source_stride;
  const Manner manner{caching == Caching::streaming && has_avx2(),
                      distance_to_next > 0 ? distance_to_next : ahead};
  if (!look) {
    copy_all(axes, transposed, conversion, source, target, manner);
  } else {
    std::vector<Axis> step(axes.begin(), axes.end());
    if (transposed != nullptr) transposed = &step[transposed - axes.data()];
    // A line of the target that two steps share would be written through the cache, twice.
    const auto lead =
        static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(target) % kCacheLine);
    const std::int64_t early =
        axes.size() == 1 && outer.target_stride > 0 ? lead / outer.target_stride : 0;
    for (std::int64_t row = 0; row < outer.extent; row += step[0].extent) {
      step[0].extent = std::min(row == 0 ? rows - early : rows, outer.extent - row);
      copy_all(step, transposed, conversion, source + row * outer.source_stride,
               target + row * outer.target_stride, manner);
      look(row, step[0].extent);
    }
  }
#if defined(__x86_64__)
  if (manner.is_streaming) _mm_sfence();  // Streaming stores are not ordered with later ones.
#endif
}

}  // namespace shardwright
