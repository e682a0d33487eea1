#pragma once

#include <map>
#include <unordered_map>

#include "runtime/state/target/schedules.h"

namespace shardwright {

using StatefulPtr = std::shared_ptr<Stateful>;

/// Adds to a matching what it takes to put saved structures in the place of a target's values.
class Replacer {
 public:
  Replacer(const MatchContext& context, Matching& matching, const Schedules& schedules)
      : context_(context), matching_(matching), schedules_(schedules) {
    find_kinds("", context.catalog.root);
  }

  /// The state of an object, which gets it back at the end, inner objects before outer ones.
  Value& borrow_state(Stateful& object);
  /// Kept values stay, tensors that the target has are filled, and the others get new memory. A
  /// tensor of the target that `saved` lacks is missing.
  /// `target` must last until the finishers have run.
  void replace(const std::string& name, Value& target, const std::string& saved_name,
               const Value& saved);
  /// Notes that a foreign object is to replace `own`, which may be null, unless the two differ only
  /// in their tensors.
  void note_record(const std::string& name, const Value* own, const Value& saved);
  /// Passes on the kind marks at and below `saved_name`, for a value that a module decodes itself.
  void note_kinds_under(const std::string& name, const std::string& saved_name);
  /// Comes after all other finishers have been added.
  void finish();

 private:
  void find_kinds(const std::string& name, const Value& saved);
  void restore_kept_keys(const std::string& name, const Value& old, Value& saved) const;
  const Value& allocate(const EntryPtr& entry);

  const MatchContext& context_;
  Matching& matching_;
  const Schedules& schedules_;
  std::list<std::function<void()>> object_finishers_;
  std::unordered_map<EntryPtr, Value> allocated_;
  // By saved name; see formats/common/annex/kind_marks.h.
  std::map<std::string, Value> kinds_;
};

}  // namespace shardwright
