#pragma once

#include <unordered_map>

#include "runtime/load/matching.h"

namespace shardwright {

using StatefulPtr = std::shared_ptr<Stateful>;

/// Adds to a matching what it takes to put saved structures in the place of a target's values.
class Replacer {
 public:
  Replacer(const MatchContext& context, Matching& matching)
      : context_(context), matching_(matching) {}

  /// The state of an object, which gets it back at the end, inner objects before outer ones.
  Value& borrow_state(Stateful& object);
  /// Kept values stay, tensors that the target has are filled, and the others get new memory.
  /// `target` must last until the finishers have run.
  void replace(const std::string& name, Value& target, const std::string& saved_name,
               const Value& saved);
  /// Comes after all other finishers have been added.
  void finish();

 private:
  void restore_kept_keys(const std::string& name, const Value& old, Value& saved) const;
  const Value& allocate(const EntryPtr& entry);

  const MatchContext& context_;
  Matching& matching_;
  std::list<std::function<void()>> object_finishers_;
  std::unordered_map<EntryPtr, Value> allocated_;
};

}  // namespace shardwright
