#pragma once

#include <optional>

#include <shardwright/policy.h>
#include <shardwright/value.h>

#include "shard/entry.h"

namespace shardwright {

struct Catalog;
struct Target;

/// What a target itself knows of the way that its library stores it.
struct ImpliedPolicy {
  Policy policy;
  /// Whether saved optimizer state follows the rules. Mostly it must not: a library converts only
  /// the weights as it saves, and writes their optimizer as it is in memory.
  bool moves_optimizers = false;
};

/// Makes the tensors that a load adds to its target. A binding has its own library make them.
class Allocator {
 public:
  /// The one for C++ targets.
  static Allocator& standard();
  virtual ~Allocator() = default;

  /// A new tensor, sharded and placed as `like` is. If that is null, it is whole and on the host.
  virtual Value allocate(const Shape& shape, DType dtype, const Value* like);
  /// Makes `target`, through all its handles, refer to what was allocated for it.
  virtual void install(const Value& target, const Value& resized);
  /// Called once the user's policy has been applied, for the rules that are to follow it.
  virtual std::optional<ImpliedPolicy> implied_policy(const Target& /*target*/,
                                                      const Catalog& /*catalog*/,
                                                      const Policy& /*users*/) {
    return std::nullopt;
  }
  /// Called before the target changes, so that a binding can throw if it could not finish the load.
  /// It gets the foreign objects that it would have to build, and the names that the policy keeps.
  virtual void check(const std::vector<std::pair<std::string, Value>>& /*records*/,
                     const std::vector<std::string>& /*kept*/) {}

  /// allocate() for a saved tensor. A defective entry may claim any size, and is refused by name
  /// later, so it gets an empty tensor.
  Value allocate_for(const Entry& entry, const Value* like) {
    return entry.defect().empty() ? allocate(entry.shape, entry.dtype, like) : Tensor();
  }
};

}  // namespace shardwright
