#include "tests/ranks/states.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "shard/geometry.h"

namespace shardwright::test {
namespace {

constexpr char kBlank = '\xa5';

std::uint64_t scramble(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t bits = (index + 1) * 0x9e3779b97f4a7c15U + seed * 0xd1342543de82ef95U;
  bits = (bits ^ bits >> 31) * 0xbf58476d1ce4e5b9U;
  return bits ^ bits >> 29;
}

// To bfloat16's 8 significant bits in one step, ties to even.
double round_to_bfloat16(double value) {
  constexpr std::uint64_t kUnit = std::uint64_t{1} << 45;
  const auto bits = std::bit_cast<std::uint64_t>(value);
  return std::bit_cast<double>((bits + kUnit / 2 - 1 + bits / kUnit % 2) / kUnit * kUnit);
}

bool is_castable(DType dtype) {
  return dtype == DType::bfloat16 || dtype == DType::float32 || dtype == DType::float64;
}

// The bits of an element, as `dtype`. Those that may be cast are finite, and the rest arbitrary.
std::uint64_t element_of(const Pattern& pattern, std::int64_t index, DType dtype) {
  const std::uint64_t bits = scramble(pattern.seed, index);
  if (!is_castable(pattern.dtype)) return pattern.dtype == DType::boolean ? bits & 1 : bits;
  double value = static_cast<double>(static_cast<std::int64_t>(bits)) * 0x1p-60;
  if (pattern.dtype == DType::float32) value = static_cast<float>(value);
  if (pattern.dtype == DType::bfloat16 || dtype == DType::bfloat16)
    value = round_to_bfloat16(value);
  if (dtype == DType::float64) return std::bit_cast<std::uint64_t>(value);
  const auto single = std::bit_cast<std::uint32_t>(static_cast<float>(value));
  return dtype == DType::float32 ? single : single >> 16;
}

Tensor blank_storage(Shape shape, DType dtype, Memory memory) {
  if (memory == Memory::transposed && !shape.empty()) std::swap(shape.front(), shape.back());
  for (std::int64_t& size : shape) size += memory == Memory::padded ? 2 : 0;
  Tensor storage = Tensor::empty(shape, dtype);
  std::fill_n(storage.data(), storage.nbytes(), static_cast<std::byte>(kBlank));
  return storage;
}

Tensor view_of(const Tensor& storage, const Shape& shape, Memory memory) {
  if (memory == Memory::dense || shape.empty()) return storage;
  if (memory == Memory::padded) return storage.slice({Shape(shape.size(), 1), shape});
  return storage.transpose(0, static_cast<int>(shape.size()) - 1);
}

Tensor filled_storage(const Pattern& pattern, const Box& box, DType dtype, Memory memory) {
  Tensor storage = blank_storage(box.shape, dtype, memory);
  const Tensor view = view_of(storage, box.shape, memory);
  const Strides& strides = view.strides();
  std::byte* const data = view.data();
  const std::int64_t size = size_of(dtype);
  Shape at(box.shape.size(), 0);
  for (std::int64_t left = view.numel(); left > 0; --left) {
    std::int64_t index = 0;
    std::int64_t place = 0;
    for (std::size_t d = 0; d < at.size(); ++d) {
      index = index * pattern.shape[d] + box.offset[d] + at[d];
      place += at[d] * strides[d];
    }
    const std::uint64_t bits[] = {element_of(pattern, index, dtype), scramble(0, index)};
    std::memcpy(data + place * size, bits, size);
    for (std::size_t d = at.size(); d-- > 0 && ++at[d] == box.shape[d];) at[d] = 0;
  }
  return storage;
}

}  // namespace

Tensor TestState::add_shard(const Pattern& pattern, const Box& box, const Holding& holding) {
  const DType dtype = holding.dtype.value_or(pattern.dtype);
  const Tensor storage = (filled_ ? filled_storage(pattern, box, dtype, holding.memory)
                                  : blank_storage(box.shape, dtype, holding.memory))
                             .to(device_);
  buffers_.push_back({pattern, box, holding.memory, storage});
  return view_of(storage, box.shape, holding.memory);
}

TestState& TestState::add(const Pattern& pattern, const Holding& holding) {
  if (std::count(holding.absent_from.begin(), holding.absent_from.end(), rank()) > 0) return *this;
  if (!holding.sharding) {
    dict[pattern.name] = add_shard(pattern, Box::whole(pattern.shape), holding);
    return *this;
  }
  const DType dtype = holding.dtype.value_or(pattern.dtype);
  std::vector<Tensor> shards;
  for (const Box& box : holding.sharding->boxes(pattern.shape, rank())) {
    shards.push_back(add_shard(pattern, box, holding));
  }
  dict[pattern.name] =
      shards.empty()
          ? ShardedTensor::empty(pattern.shape, dtype, *holding.sharding, rank(), device_)
          : ShardedTensor::from_local(pattern.shape, dtype, *holding.sharding, rank(), shards);
  return *this;
}

std::string TestState::faults() const {
  std::string lines;
  for (const auto& [pattern, box, memory, storage] : buffers_) {
    const std::string found = bytes_in(storage);
    const std::string expected = bytes_in(filled_storage(pattern, box, storage.dtype(), memory));
    if (found == expected) continue;
    const auto first = std::mismatch(found.begin(), found.end(), expected.begin()).first;
    lines += pattern.name + " " + to_string(pattern.shape) + ", " + to_string(box) +
             ": wrong from byte " + std::to_string(first - found.begin()) + " of its buffer\n";
  }
  return lines;
}

bool TestState::is_blank() const {
  return std::all_of(buffers_.begin(), buffers_.end(), [](const Buffer& buffer) {
    return bytes_in(buffer.storage).find_first_not_of(kBlank) == std::string::npos;
  });
}

void TestState::wipe() const {
  for (const auto& [pattern, box, memory, storage] : buffers_) {
    storage.copy_from(blank_storage(box.shape, storage.dtype(), memory));
  }
}

Tensor tensor_of(const Pattern& pattern, Device device) {
  return filled_storage(pattern, Box::whole(pattern.shape), pattern.dtype, Memory::dense)
      .to(device);
}

std::string bytes_in(const Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  Tensor host = tensor.to(Device());
  if (!host.is_contiguous()) host = host.clone();
  return {reinterpret_cast<const char*>(host.data()), static_cast<std::size_t>(host.nbytes())};
}

}  // namespace shardwright::test
