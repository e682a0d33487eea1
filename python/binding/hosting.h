#pragma once

#include "python/binding/wire.h"
#include "runtime/state/target/allocator.h"

namespace shardwright::python {

/// Has a Python object with `allocate`, `install` and `check`, which must outlive it, make a load's
/// tensors.
class PythonAllocator final : public Allocator {
 public:
  explicit PythonAllocator(nb::handle maker) : maker_(maker) {}
  Value allocate(const Shape& shape, DType dtype, const Value* like) override;
  void install(const Value& target, const Value& resized) override;
  void check(const std::vector<std::pair<std::string, Value>>& records,
             const std::vector<std::string>& kept) override;

 private:
  nb::handle maker_;
};

}  // namespace shardwright::python
