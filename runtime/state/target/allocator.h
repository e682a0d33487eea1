#pragma once

#include <shardwright/value.h>

namespace shardwright {

/// Makes the tensors that a load adds to its target. A binding has its own library make them.
class Allocator {
 public:
  static Allocator& standard();
  virtual ~Allocator() = default;

  /// Sharded and placed as `like` is; whole and on the host if that is null.
  virtual Value allocate(const Shape& shape, DType dtype, const Value* like);
  /// Makes `target`, through all its handles, refer to what was allocated for it.
  virtual void install(const Value& target, const Value& resized);
  /// Called before the target changes, to throw if the binding could not finish the load. It gets
  /// the foreign objects that it would have to build, and the names that the policy keeps.
  virtual void check(const std::vector<std::pair<std::string, Value>>& /*records*/,
                     const std::vector<std::string>& /*kept*/) {}
};

}  // namespace shardwright
