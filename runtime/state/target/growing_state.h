#pragma once

#include <unordered_set>

#include "runtime/names/match/saved_index.h"
#include "runtime/state/target/replacer.h"

namespace shardwright {

/// Loads the state of an object such as a data loader or a replay buffer, which has other keys
/// after training than at the start. The tensors that it already has are matched like any others.
/// This class gives it the rest of what was saved, and reports how the keys differ.
class GrowingState {
 public:
  GrowingState(SavedIndex& saved, Replacer& replacer, const MatchContext& context,
               Matching& matching)
      : saved_(saved), replacer_(replacer), context_(context), matching_(matching) {}

  /// Notes a plain value that the checkpoint lacks. grow() later decides, for its container,
  /// whether that is an error.
  void note_absent(const Value& value) { absent_.insert(&value); }
  /// Makes a container like the saved one, once its items have been matched by name: it gains the
  /// saved items that nothing took, loses the absent ones, and takes the saved order. `saved` may
  /// be null. Call this for inner containers before outer ones.
  void grow(const std::string& name, Value& container, SavedIndex::Node* saved);
  /// The same for a dict whose tensors are fixed: it takes only the saved plain values.
  void gain_values(const std::string& name, Dict& dict, SavedIndex::Node* saved);
  /// For plain values that are replaced as a whole: reports the keys that only one side has.
  void compare(const std::string& name, const Value& declared, SavedIndex::Node& saved);

 private:
  using Children = std::vector<SavedIndex::Child>;

  void report(const std::string& name, const Value& declared, const std::vector<Value>& lacking,
              const Children& gained);
  void report_lacking(const std::string& name, bool is_per_rank);

  SavedIndex& saved_;
  Replacer& replacer_;
  const MatchContext& context_;
  Matching& matching_;
  std::unordered_set<const Value*> absent_;
};

}  // namespace shardwright
