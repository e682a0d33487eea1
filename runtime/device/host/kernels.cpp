#include "runtime/device/host/kernels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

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
// in order, whatever the patch's size. The inner loops would not be vectorised if they were
// unrolled fully first.
template <int Rows, int Columns>
[[gnu::always_inline]] inline void add_patch(const float* left, const float* right,
                                             std::int64_t rank, std::int64_t pitch, float scale,
                                             Run<float>* values, std::int64_t column) {
  std::array<std::array<float, Columns>, Rows> sums{};
  for (std::int64_t k = 0; k < rank; ++k) {
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 2
      for (int j = 0; j < Columns; ++j)
        sums[i][j] = std::fma(left[i * rank + k], right[k * pitch + column + j], sums[i][j]);
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < Rows; ++i) {
    float* row = values[i].data() + column;
#pragma GCC unroll 2
    for (int j = 0; j < Columns; ++j) row[j] = std::fma(sums[i][j], scale, row[j]);
  }
}

template <int Rows>
[[gnu::always_inline]] inline void update_rows(const KernelCall& call, float scale,
                                               std::int64_t row) {
  constexpr int kColumns = 16;
  const std::int64_t width = call.box.shape[1];
  const std::int64_t rank = call.computation->inputs[0]->shape[0];
  const std::int64_t pitch = std::max(call.right_pitch, width);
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
      add_patch<Rows, kColumns>(left, right, rank, pitch, scale, values.data(), column);
    for (; column < count; ++column)
      add_patch<Rows, 1>(left, right, rank, pitch, scale, values.data(), column);
    for (int i = 0; i < Rows; ++i) narrow_run(values[i].data(), call, first_of(i), count);
  }
}

[[gnu::always_inline]] inline void update(const KernelCall& call, const LowRankUpdate& how) {
  constexpr int kRows = 4;
  std::int64_t row = 0;
  for (; row + kRows <= call.box.shape[0]; row += kRows) update_rows<kRows>(call, how.scale, row);
  for (; row < call.box.shape[0]; ++row) update_rows<1>(call, how.scale, row);
}

// Cuts a double to 13 bits, of which the last is set if anything was cut. That is two more than a
// 16-bit float has, so rounding the result to one is the same as rounding the double. It must be
// within float's range.
[[gnu::always_inline]] inline float round_to_odd(double value) {
  constexpr std::uint64_t kCut = (std::uint64_t{1} << 40) - 1;
  const auto bits = std::bit_cast<std::uint64_t>(value);
  return static_cast<float>(std::bit_cast<double>((bits | ((bits & kCut) + kCut)) & ~kCut));
}

// Adds a run of each of several inputs, in their order. Storing the sums is what takes the time, so
// more inputs at once are quicker.
template <class Term, std::size_t Inputs, class Sum>
[[gnu::always_inline]] inline void add_terms(const std::array<const std::byte*, Inputs>& terms,
                                             const double* weights, bool are_first,
                                             Sum* __restrict sums, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    // Adding anything to a negative zero leaves it as it is, and that goes for either zero.
    Sum sum = are_first ? -Sum{0} : sums[i];
    for (std::size_t k = 0; k < Inputs; ++k) {
      Term term;
      std::memcpy(&term, terms[k] + i * sizeof(Term), sizeof(Term));
      const Sum wide = convert<Widened<Term>>(term);
      // No processor has an instruction that fuses long doubles.
      if constexpr (std::is_same_v<Sum, long double>) sum += weights[k] * wide;
      if constexpr (std::is_same_v<Sum, double>) sum = std::fma(weights[k], wide, sum);
    }
    sums[i] = sum;
  }
}

// `Term` holds the values of every input.
template <class Term, class Sum>
[[gnu::always_inline]] inline void add_up(const KernelCall& call, const WeightedSum& how) {
  const std::int64_t total = numel(call.box.shape) * (is_complex(call.dtype) ? 2 : 1);
  // A mean with no negative weight lies between its terms, and so within float's range.
  const bool goes_through_float =
      std::is_same_v<Term, float> && size_of(component_of(call.dtype)) == 2 &&
      std::ranges::min(how.weights) >= 0 &&
      std::accumulate(how.weights.begin(), how.weights.end(), 0.0) <= how.divisor;
  // Multiplying is quicker, and gives the same for a power of two.
  int exponent = 0;
  const bool multiplies = std::frexp(how.divisor, &exponent) == 0.5;
  const Sum divisor = how.divisor;
  const Sum inverse = 1 / divisor;
  std::vector<DType> dtypes;
  for (const EntryPtr& input : call.computation->inputs)
    dtypes.push_back(component_of(input->dtype));
  Run<Term> terms;
  Run<Sum> sums;
  for (std::int64_t done = 0; done < total; done += kRun) {
    const std::int64_t count = std::min(kRun, total - done);
    const auto input = [&](std::size_t k) { return call.inputs[k] + done * size_of(dtypes[k]); };
    for (std::size_t k = 0; k < dtypes.size();) {
      const double* weights = &how.weights[k];
      const auto are_bfloat16 = [&](std::size_t n) {
        return k + n <= dtypes.size() &&
               std::cmp_equal(std::ranges::count(std::span(dtypes).subspan(k, n), DType::bfloat16),
                              n);
      };
      if (are_bfloat16(4)) {
        add_terms<BFloat16, 4>({input(k), input(k + 1), input(k + 2), input(k + 3)}, weights,
                               k == 0, sums.data(), count);
        k += 4;
      } else if (are_bfloat16(2)) {
        add_terms<BFloat16, 2>({input(k), input(k + 1)}, weights, k == 0, sums.data(), count);
        k += 2;
      } else {
        widen_run(dtypes[k], input(k), terms.data(), count);
        add_terms<Term, 1>({reinterpret_cast<std::byte*>(terms.data())}, weights, k == 0,
                           sums.data(), count);
        ++k;
      }
    }
    const auto mean = [&](std::int64_t i) {
      return static_cast<double>(multiplies ? sums[i] * inverse : sums[i] / divisor);
    };
    if (goes_through_float) {
      Run<float> results;
      for (std::int64_t i = 0; i < count; ++i) results[i] = round_to_odd(mean(i));
      narrow_run(results.data(), call, done, count);
    } else {
      Run<double> results;
      for (std::int64_t i = 0; i < count; ++i) results[i] = mean(i);
      narrow_run(results.data(), call, done, count);
    }
  }
}

bool has_doubles(const Computation& computation) {
  return std::ranges::any_of(computation.inputs, [](const EntryPtr& input) {
    return component_of(input->dtype) == DType::float64;
  });
}

[[gnu::always_inline]] inline void run_any_kernel(const KernelCall& call) {
  const Computation& computation = *call.computation;
  if (const auto* scaling = std::get_if<Dequantization>(&computation.kernel))
    return dequantize(call, *scaling);
  if (const auto* low_rank = std::get_if<LowRankUpdate>(&computation.kernel))
    return update(call, *low_rank);
  const auto& sum = std::get<WeightedSum>(computation.kernel);
  has_doubles(computation) ? add_up<double, long double>(call, sum)
                           : add_up<float, double>(call, sum);
}

SHARDWRIGHT_FMA void run_kernel_with_fma(const KernelCall& call) { run_any_kernel(call); }

// Sums in double take the most instructions for each byte, and so get the widest registers.
SHARDWRIGHT_AVX512 void add_up_with_avx512(const KernelCall& call, const WeightedSum& how) {
  add_up<float, double>(call, how);
}

}  // namespace

void run_kernel(const KernelCall& call) {
  const auto* sum = std::get_if<WeightedSum>(&call.computation->kernel);
  if (sum != nullptr && has_avx512() && !has_doubles(*call.computation))
    return add_up_with_avx512(call, *sum);
  has_fma() ? run_kernel_with_fma(call) : run_any_kernel(call);
}

}  // namespace shardwright
