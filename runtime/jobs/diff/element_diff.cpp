#include "runtime/jobs/diff/element_diff.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <complex>
#include <cstring>
#include <limits>
#include <vector>

#include "runtime/device/host/cast.h"
#include "shard/dtype_traits.h"

namespace shardwright {
namespace {

// Wide enough for every 64-bit integer, on x86-64 and AArch64.
using Number = std::complex<long double>;
constexpr std::int64_t kBatch = 1024;

bool is_only_bits(DType dtype) { return !can_cast(component_of(dtype), DType::float64); }

template <class Wide>
void widen(DType dtype, const std::byte* elements, std::span<Number> numbers) {
  const std::size_t parts = is_complex(dtype) ? 2 : 1;
  std::vector<Wide> wide(numbers.size() * parts);
  auto* target = reinterpret_cast<std::byte*>(wide.data());
  if (component_of(dtype) == dtype_of<Wide>()) {
    std::memcpy(target, elements, wide.size() * sizeof(Wide));
  } else {
    cast_elements(component_of(dtype), elements, dtype_of<Wide>(), target, std::ssize(wide));
  }
  for (std::size_t i = 0; i < numbers.size(); ++i)
    numbers[i] = Number(wide[i * parts], parts == 2 ? wide[i * 2 + 1] : 0);
}

void read_numbers(DType dtype, const std::byte* elements, std::span<Number> numbers) {
  if (is_only_bits(dtype)) return;
  (dtype == DType::int64    ? widen<std::int64_t>
   : dtype == DType::uint64 ? widen<std::uint64_t>
                            : widen<double>)(dtype, elements, numbers);
}

long double gap_between(long double a, long double b) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  return std::isnan(a) || std::isnan(b) ? std::numeric_limits<long double>::infinity()
                                        : std::abs(a - b);
}

long double length_of(long double real, long double imaginary) {
  return imaginary == 0 ? std::abs(real) : std::hypot(real, imaginary);
}

}  // namespace

void ElementDiff::merge(const ElementDiff& other) {
  if (other.count == 0) return;
  const std::int64_t total = count + other.count;
  if (count == 0 || other.largest > largest || (other.largest == largest && other.index < index))
    *this = other;
  count = total;
}

ElementDiff compare_elements(DType first_dtype, std::span<const std::byte> first,
                             DType second_dtype, std::span<const std::byte> second,
                             std::int64_t index, Tolerance tolerance) {
  ElementDiff found;
  const bool is_one_dtype = first_dtype == second_dtype;
  if (is_one_dtype && std::memcmp(first.data(), second.data(), first.size()) == 0) return found;
  const bool counts_bits = is_one_dtype && (is_only_bits(first_dtype) ||
                                            (tolerance.absolute == 0 && tolerance.relative == 0));
  const std::array sizes{size_of(first_dtype), size_of(second_dtype)};
  const std::int64_t count = std::ssize(first) / sizes[0];
  std::vector<Number> a(std::min(count, kBatch));
  std::vector<Number> b(a.size());
  for (std::int64_t done = 0; done < count; done += kBatch) {
    const std::int64_t batch = std::min(kBatch, count - done);
    const std::array starts{&first[done * sizes[0]], &second[done * sizes[1]]};
    if (is_one_dtype && std::memcmp(starts[0], starts[1], batch * sizes[0]) == 0) continue;
    read_numbers(first_dtype, starts[0], std::span(a).first(batch));
    read_numbers(second_dtype, starts[1], std::span(b).first(batch));
    for (std::int64_t i = 0; i < batch; ++i) {
      const long double gap =
          length_of(gap_between(a[i].real(), b[i].real()), gap_between(a[i].imag(), b[i].imag()));
      const bool differs =
          counts_bits
              ? std::memcmp(starts[0] + i * sizes[0], starts[1] + i * sizes[0], sizes[0]) != 0
              : std::isinf(gap) ||
                    gap > tolerance.absolute +
                              tolerance.relative * length_of(b[i].real(), b[i].imag());
      if (!differs || (found.count++ > 0 && static_cast<double>(gap) <= found.largest)) continue;
      found.largest = static_cast<double>(gap);
      found.index = index + done + i;
      for (const std::size_t side : {0, 1})
        std::memcpy(found.elements[side].data(), starts[side] + i * sizes[side], sizes[side]);
    }
  }
  return found;
}

std::string describe_element(DType dtype, const std::byte* element) {
  if (is_only_bits(dtype)) {
    std::uint16_t bits = 0;
    std::memcpy(&bits, element, size_of(dtype));
    return fmt::format("{:#x}", bits);
  }
  Number number;
  read_numbers(dtype, element, {&number, 1});
  const auto text = [&](long double part) {
    if (!is_floating_point(component_of(dtype))) return fmt::format("{:.0f}", part);
    return component_of(dtype) == DType::float64 ? fmt::to_string(static_cast<double>(part))
                                                 : fmt::to_string(static_cast<float>(part));
  };
  return is_complex(dtype) ? fmt::format("({}, {})", text(number.real()), text(number.imag()))
                           : text(number.real());
}

}  // namespace shardwright
