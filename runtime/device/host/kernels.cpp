#include "runtime/device/host/kernels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "runtime/device/host/cast.h"
#include "runtime/device/host/cpu.h"
#include "runtime/device/host/scalar_cast.h"
#include "shard/dtype_traits.h"
#include "shard/geometry.h"

// Each kernel widens a short run of elements, works on it in the cache, and narrows it with the
// usual cast. Every product that is added to something is an explicit std::fma, so that the
// compiler has no choice that could change a bit.
namespace shardwright {
namespace {

constexpr std::int64_t kRun = 1024;

template <class T>
struct alignas(64) Run : std::array<T, kRun> {};

template <class T>
void widen_run(DType from, const std::byte* source, T* target, std::int64_t count) {
  if (from == dtype_of<T>()) {
    std::memcpy(target, source, count * sizeof(T));
  } else {
    cast_elements(from, source, dtype_of<T>(), reinterpret_cast<std::byte*>(target), count,
                  CastLoss::overflow);
  }
}

// `first` counts elements of the dtype's component.
template <class T>
void narrow_run(const T* source, const KernelCall& call, std::int64_t first, std::int64_t count) {
  const DType to = component_of(call.dtype);
  std::byte* target = call.result + first * size_of(to);
  if (to == dtype_of<T>()) {
    std::memcpy(target, source, count * sizeof(T));
  } else {
    cast_elements(dtype_of<T>(), reinterpret_cast<const std::byte*>(source), to, target, count,
                  call.loss);
  }
}

// `first` is the position of the first value, counted from the low half of codes[0].
[[gnu::always_inline]] inline void widen_float4(const std::byte* codes, std::int64_t first,
                                                float* target, std::int64_t count) {
  static constexpr std::array<float, 16> kValues{0,     0.5,  1,  1.5,  2,  3,  4,  6,
                                                 -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};
  static constexpr auto kPairs = [] {
    std::array<std::array<float, 2>, 256> pairs{};
    for (std::size_t i = 0; i < pairs.size(); ++i) pairs[i] = {kValues[i % 16], kValues[i / 16]};
    return pairs;
  }();
  const auto* byte = reinterpret_cast<const std::uint8_t*>(codes) + first / 2;
  const float* end = target + count;
  if (first % 2 == 1) *target++ = kPairs[*byte++][1];
  for (; end - target >= 2; target += 2) std::memcpy(target, &kPairs[*byte++], 2 * sizeof(float));
  if (target < end) *target = kPairs[*byte][0];
}

// The position, among the scales of `grid`, of the first one for a row of `box`.
std::int64_t first_scale_of(std::int64_t row, const Box& box, const Shape& block, const Box& grid) {
  std::int64_t position = 0;
  std::int64_t stride = grid.shape.back();
  for (std::size_t d = box.shape.size() - 1; d-- > 0; row /= box.shape[d]) {
    position += ((box.offset[d] + row % box.shape[d]) / block[d] - grid.offset[d]) * stride;
    stride *= grid.shape[d];
  }
  return position;
}

[[gnu::always_inline]] inline void dequantize(const KernelCall& call, const Dequantization& how) {
  const Box& box = call.box;
  const std::vector<Box> inputs = call.computation->input_boxes(box);
  const DType code = call.computation->inputs[0]->dtype;
  DType scale = call.computation->inputs[1]->dtype;
  if (scale == DType::uint8) scale = DType::float8_e8m0fnu;
  const std::int64_t width = box.shape.back();
  const std::int64_t block = how.block.back();
  Run<float> values;
  Run<float> scales;
  for (std::int64_t row = 0; row < numel(box.shape) / width; ++row) {
    const std::byte* codes = call.inputs[0] + row * inputs[0].shape.back();
    const std::int64_t first_scale = first_scale_of(row, box, how.block, inputs[1]);
    for (std::int64_t done = 0; done < width; done += kRun) {
      const std::int64_t count = std::min(kRun, width - done);
      const std::int64_t column = box.offset.back() + done;
      if (how.is_packed) {
        widen_float4(codes, box.offset.back() % 2 + done, values.data(), count);
      } else {
        widen_run(code, codes + done, values.data(), count);
      }
      const std::int64_t position = first_scale + column / block - inputs[1].offset.back();
      widen_run(scale, call.inputs[1] + position * size_of(scale), scales.data(),
                (column + count - 1) / block + 1 - column / block);
      std::int64_t end = block - column % block;
      for (std::int64_t i = 0, k = 0; i < count; end += block, ++k) {
        const float factor = scales[k];
        for (const std::int64_t stop = std::min(end, count); i < stop; ++i) values[i] *= factor;
      }
      narrow_run(values.data(), call, row * width + done, count);
    }
  }
}

// Adds a patch of the product to `values`. Its sums stay in registers, and each runs over the rank
// in order, whatever the patch's size.
template <int Rows, int Columns>
[[gnu::always_inline]] inline void add_patch(const float* left, const float* right,
                                             std::int64_t rank, std::int64_t pitch, float scale,
                                             Run<float>* values, std::int64_t column) {
  std::array<std::array<float, Columns>, Rows> sums{};
  for (std::int64_t k = 0; k < rank; ++k) {
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) {
      // Unrolled first, this loop would not be vectorised.
#pragma GCC unroll 2
      for (int j = 0; j < Columns; ++j)
        sums[i][j] = std::fma(left[i * rank + k], right[k * pitch + column + j], sums[i][j]);
    }
  }
  for (int i = 0; i < Rows; ++i) {
    for (int j = 0; j < Columns; ++j)
      values[i][column + j] = std::fma(sums[i][j], scale, values[i][column + j]);
  }
}

template <int Rows>
[[gnu::always_inline]] inline void update_rows(const KernelCall& call, float scale,
                                               std::int64_t row) {
  constexpr int kColumns = 16;
  const std::int64_t width = call.box.shape[1];
  const std::int64_t rank = call.computation->inputs[0]->shape[0];
  const DType base = call.computation->inputs[2]->dtype;
  const float* left = reinterpret_cast<const float*>(call.inputs[1]) + row * rank;
  std::array<Run<float>, Rows> values;
  for (std::int64_t done = 0; done < width; done += kRun) {
    const std::int64_t count = std::min(kRun, width - done);
    const float* right = reinterpret_cast<const float*>(call.inputs[0]) + done;
    const auto first_of = [&](int i) { return (row + i) * width + done; };
    for (int i = 0; i < Rows; ++i)
      widen_run(base, call.inputs[2] + first_of(i) * size_of(base), values[i].data(), count);
    std::int64_t column = 0;
    for (; column + kColumns <= count; column += kColumns)
      add_patch<Rows, kColumns>(left, right, rank, width, scale, values.data(), column);
    for (; column < count; ++column)
      add_patch<Rows, 1>(left, right, rank, width, scale, values.data(), column);
    for (int i = 0; i < Rows; ++i) narrow_run(values[i].data(), call, first_of(i), count);
  }
}

[[gnu::always_inline]] inline void update(const KernelCall& call, const LowRankUpdate& how) {
  constexpr int kRows = 4;
  std::int64_t row = 0;
  for (; row + kRows <= call.box.shape[0]; row += kRows) update_rows<kRows>(call, how.scale, row);
  for (; row < call.box.shape[0]; ++row) update_rows<1>(call, how.scale, row);
}

// narrow_to_float() without its branches.
[[gnu::always_inline]] inline float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  const double size = std::abs(value);
  const double rounded = std::abs(static_cast<double>(nearest));
  const std::uint32_t has_grown = rounded > size ? 1 : 0;
  const std::uint32_t has_shrunk = rounded < size ? 1 : 0;
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(nearest) - has_grown) | has_grown |
                              has_shrunk);
}

// Each input is widened to `Term`, which holds it exactly.
template <class Term, class Sum>
[[gnu::always_inline]] inline void add_up(const KernelCall& call, const WeightedSum& how) {
  const std::int64_t total = numel(call.box.shape) * (is_complex(call.dtype) ? 2 : 1);
  const bool is_small = size_of(component_of(call.dtype)) < size_of(DType::float32);
  Run<Term> terms;
  Run<Sum> sums;
  for (std::int64_t done = 0; done < total; done += kRun) {
    const std::int64_t count = std::min(kRun, total - done);
    // Adding anything to a negative zero leaves it as it is, and that goes for either zero.
    std::fill_n(sums.data(), count, -Sum{0});
    for (std::size_t k = 0; k < how.weights.size(); ++k) {
      const DType from = component_of(call.computation->inputs[k]->dtype);
      widen_run(from, call.inputs[k] + done * size_of(from), terms.data(), count);
      const Sum weight = how.weights[k];
      for (std::int64_t i = 0; i < count; ++i) {
        // No processor has an instruction that fuses long doubles.
        if constexpr (std::is_same_v<Sum, long double>) sums[i] += weight * terms[i];
        if constexpr (std::is_same_v<Sum, double>) sums[i] = std::fma(weight, terms[i], sums[i]);
      }
    }
    const Sum divisor = how.divisor;
    if constexpr (std::is_same_v<Term, float>) {
      if (is_small) {
        for (std::int64_t i = 0; i < count; ++i) terms[i] = round_to_odd(sums[i] / divisor);
        narrow_run(terms.data(), call, done, count);
        continue;
      }
    }
    Run<double> results;
    for (std::int64_t i = 0; i < count; ++i) results[i] = static_cast<double>(sums[i] / divisor);
    narrow_run(results.data(), call, done, count);
  }
}

[[gnu::always_inline]] inline void run_any_kernel(const KernelCall& call) {
  const Computation& computation = *call.computation;
  if (const auto* scaling = std::get_if<Dequantization>(&computation.kernel))
    return dequantize(call, *scaling);
  if (const auto* low_rank = std::get_if<LowRankUpdate>(&computation.kernel))
    return update(call, *low_rank);
  const auto& sum = std::get<WeightedSum>(computation.kernel);
  const bool has_doubles = std::ranges::any_of(computation.inputs, [](const EntryPtr& input) {
    return component_of(input->dtype) == DType::float64;
  });
  has_doubles ? add_up<double, long double>(call, sum) : add_up<float, double>(call, sum);
}

SHARDWRIGHT_FMA void run_kernel_with_fma(const KernelCall& call) { run_any_kernel(call); }

}  // namespace

void run_kernel(const KernelCall& call) {
  has_fma() ? run_kernel_with_fma(call) : run_any_kernel(call);
}

}  // namespace shardwright
