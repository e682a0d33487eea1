#pragma once

#include <map>
#include <unordered_map>

#include "runtime/names/schedules/schedules.h"
#include "runtime/state/target/matching.h"

namespace shardwright {

using StatefulPtr = std::shared_ptr<Stateful>;

/// Loads the values that are replaced as a whole, such as a list or an optimizer's groups. It
/// builds the new value on the side, binds the tensors in it, and adds a finisher that swaps it in.
class Replacer {
 public:
  Replacer(const MatchContext& context, Matching& matching, const Schedules& schedules)
      : context_(context), matching_(matching), schedules_(schedules) {
    find_kinds("", context.catalog.root);
  }

  /// Takes an object's state dict, for matching. After the load the object gets it back through
  /// load_state_dict(), inner objects before outer ones.
  Value& borrow_state(Stateful& object);
  /// Has `saved` replace `target`, which must last until the finishers have run. Within it, values
  /// under `keep` stay, tensors that the target has are filled in place, and the others get new
  /// memory. A tensor of the target that `saved` lacks is missing.
  void replace(const std::string& name, Value& target, const std::string& saved_name,
               const Value& saved);
  /// Notes that a foreign object is to replace `own`, which may be null, unless the two differ only
  /// in their tensors.
  void note_record(const std::string& name, const Value* own, const Value& saved);
  /// Passes on the kind marks at and below `saved_name`, for a value that a module decodes itself.
  void note_kinds_under(const std::string& name, const std::string& saved_name);
  /// Call this last: it adds the finishers that give objects their state back.
  void finish();

 private:
  bool fit_subclass(const std::string& name, const Value& own, Value& saved);
  bool replace_items(const std::string& name, Value& target, const std::string& saved_name,
                     const Value& saved);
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

/// What all parts of one load's matching add to.
struct MatchResults {
  explicit MatchResults(const MatchContext& context) : replacer(context, matching, schedules) {}

  Matching matching;
  Schedules schedules{matching.mismatch};
  Replacer replacer;
};

}  // namespace shardwright
