#pragma once

#include "runtime/device/cuda/copy_job.h"
#include "runtime/device/host/scalar_cast.h"

// What one thread of the copy kernel does. It also compiles for the host, where the emulation runs
// it. A `Memory` has load<Word>(address) and store(address, word), for aligned words.
namespace shardwright::cuda {

struct alignas(16) WideWord {
  std::uint64_t low;
  std::uint64_t high;
};

template <int Size>
using Unsigned = std::conditional_t<
    Size == 1, std::uint8_t,
    std::conditional_t<Size == 2, std::uint16_t,
                       std::conditional_t<Size == 4, std::uint32_t, std::uint64_t>>>;

template <class Visit>
SHARDWRIGHT_HOST_DEVICE void with_word(int size, const Visit& visit) {
  if (size == 1) return visit(std::uint8_t{});
  if (size == 2) return visit(std::uint16_t{});
  if (size == 4) return visit(std::uint32_t{});
  visit(std::uint64_t{});
}

template <class Wide>
SHARDWRIGHT_HOST_DEVICE std::uint64_t bits_as(DType to, Wide value) {
  return with_type(to, [value](auto type) -> std::uint64_t {
    using To = decltype(type);
    return std::bit_cast<Unsigned<sizeof(To)>>(convert<To>(value));
  });
}

/// As on the host, by way of a type that loses nothing.
SHARDWRIGHT_HOST_DEVICE inline std::uint64_t cast_number(DType from, DType to, std::uint64_t bits) {
  // Between float and double a GPU need not keep a NaN's sign and payload, as the host does.
  constexpr int kExtraDigits = 29;
  constexpr std::uint64_t kDoubleInfinity = 0x7ff0000000000000;
  constexpr std::uint64_t kDoubleNan = 0x7ff8000000000000;
  constexpr std::uint32_t kFloatPayload = 0x7fffff;
  if (from == DType::uint64) return bits_as(to, bits);
  if (from == DType::float64) {
    if ((bits << 1 >> 1) <= kDoubleInfinity) return bits_as(to, std::bit_cast<double>(bits));
    bits = (bits >> 63 << 31) | kFloatNan | ((bits >> kExtraDigits) & kFloatPayload);
    from = DType::float32;
  }
  const bool is_float = with_type(from, [&bits](auto type) {
    using From = decltype(type);
    using Wide = Widened<From>;
    const auto value = std::bit_cast<From>(static_cast<Unsigned<sizeof(From)>>(bits));
    bits = std::bit_cast<Unsigned<sizeof(Wide)>>(convert<Wide>(value));
    return std::is_same_v<Wide, float>;
  });
  if (!is_float) return bits_as(to, static_cast<std::int64_t>(bits));
  if (to == DType::float64 && (bits & 0x7fffffff) > kFloatInfinity) {
    return (bits >> 31 << 63) | kDoubleNan | ((bits & kFloatPayload) << kExtraDigits);
  }
  return bits_as(to, std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
}

SHARDWRIGHT_HOST_DEVICE inline std::uint64_t apply_ops(const CopyJob& job, bool is_imaginary,
                                                       std::uint64_t bits) {
  if (job.ops.byte_swap) {
    std::uint64_t swapped = 0;
    for (int i = 0; i < job.source_size; ++i, bits >>= 8) swapped = swapped << 8 | (bits & 0xff);
    bits = swapped;
  }
  if ((job.ops.conjugate && is_imaginary) == job.ops.negate) return bits;
  return job.has_sign_bit ? bits ^ (std::uint64_t{1} << (8 * job.source_size - 1)) : 0 - bits;
}

template <class Memory>
SHARDWRIGHT_HOST_DEVICE void convert_element(const CopyJob& job, const std::byte* source,
                                             std::byte* target, const Memory& memory) {
  for (int number = 0; number < job.numbers; ++number) {
    std::uint64_t bits = 0;
    for (int at = 0; at < job.source_size; at += job.source_word, source += job.source_word) {
      with_word(job.source_word, [&](auto word) {
        bits |= std::uint64_t{memory.template load<decltype(word)>(source)} << (8 * at);
      });
    }
    bits = apply_ops(job, number == 1, bits);
    for (int step = 1; step < job.type_count; ++step) {
      bits = cast_number(job.types[step - 1], job.types[step], bits);
    }
    for (int at = 0; at < job.target_size; at += job.target_word, target += job.target_word) {
      with_word(job.target_word, [&](auto word) {
        memory.store(target, static_cast<decltype(word)>(bits >> (8 * at)));
      });
    }
  }
}

template <class Memory>
SHARDWRIGHT_HOST_DEVICE void run_copy_thread(const CopyJob& job, std::int64_t thread,
                                             std::int64_t threads, const Memory& memory) {
  for (std::int64_t unit = thread; unit < job.units; unit += threads) {
    const std::byte* source = job.source;
    std::byte* target = job.target;
    std::int64_t rest = unit;
    for (int i = 0; i < job.axis_count; ++i) {
      const Axis& axis = job.axes[i];
      // Dividing is slow on a GPU, and the outermost axis needs none.
      const std::int64_t outer = i + 1 < job.axis_count ? rest / axis.extent : 0;
      const std::int64_t index = rest - outer * axis.extent;
      source += index * axis.source_stride;
      target += index * axis.target_stride;
      rest = outer;
    }
    if (job.converts) {
      convert_element(job, source, target, memory);
    } else if (job.source_word == sizeof(WideWord)) {
      memory.store(target, memory.template load<WideWord>(source));
    } else {
      with_word(job.source_word, [&](auto word) {
        memory.store(target, memory.template load<decltype(word)>(source));
      });
    }
  }
}

}  // namespace shardwright::cuda
