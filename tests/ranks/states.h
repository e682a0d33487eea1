#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tests/ranks/world.h"

namespace shardwright::test {

/// A whole tensor that exists nowhere: any rank can work out any element from the seed.
struct Pattern {
  std::string name;
  Shape shape;
  DType dtype = DType::float32;
  std::uint64_t seed = 1;
};

/// How a shard lies in its buffer.
enum class Memory { dense, padded, transposed };

/// How the ranks hold a tensor.
struct Holding {
  /// None means a plain Tensor.
  std::optional<Sharding> sharding;
  Memory memory = Memory::dense;
  /// If not the pattern's. Only bfloat16, float32 and float64 are cast to each other.
  std::optional<DType> dtype;
  /// Ranks whose state lacks the name.
  std::vector<int> absent_from;
};

inline Holding whole() { return {}; }
inline Holding cut(int dim) { return {Sharding(Mesh::line(ranks()), {Shard{dim}})}; }

/// This rank's part of some patterns, built and checked element by element, without the planner or
/// the engine. Nothing here is collective.
class TestState {
 public:
  /// A state that holds its patterns' values.
  static TestState filled(Device device = test_device()) { return {device, true}; }
  /// A state to load into, in which every byte is 0xa5.
  static TestState blank(Device device = test_device()) { return {device, false}; }

  /// Adds a tensor to `dict` under the pattern's name.
  TestState& add(const Pattern& pattern, const Holding& holding);
  /// A line for each shard that does not hold its pattern's values, or whose padding has changed.
  std::string faults() const;
  /// Whether every byte is still 0xa5.
  bool is_blank() const;
  /// Makes it blank again.
  void wipe() const;

  Dict dict;

 private:
  struct Buffer {
    Pattern pattern;
    Box box;
    Memory memory;
    Tensor storage;
  };

  TestState(Device device, bool filled) : device_(device), filled_(filled) {}
  Tensor add_shard(const Pattern& pattern, const Box& box, const Holding& holding);

  Device device_;
  bool filled_;
  std::vector<Buffer> buffers_;
};

/// A plain tensor with a pattern's values.
Tensor tensor_of(const Pattern& pattern, Device device = test_device());
/// The row-major bytes of a tensor on any device.
std::string bytes_in(const Tensor& tensor);

}  // namespace shardwright::test
