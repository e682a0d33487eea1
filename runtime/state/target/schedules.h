#pragma once

#include <optional>

#include "runtime/state/target/matching.h"

namespace shardwright {

/// Which saved parameter group each group of a target optimizer has taken its settings from.
struct Regrouping {
  std::string optimizer;
  /// Whether the target has the optimizer itself, and not just its state dict.
  bool is_object = false;
  List saved_groups;
  /// Nothing for a group that has only new parameters.
  std::vector<std::optional<std::size_t>> sources;

  bool changes_order() const;
};

/// Whether well-known schedulers keep a list with an item for each parameter group under this key.
bool is_setting_by_group(std::string_view key);

/// What a load knows of the learning-rate schedulers in its target. A scheduler keeps lists with an
/// item for each parameter group, by position, while optimizers are matched by name. So the lists
/// must be rearranged when the groups come in another order than they were saved in.
class Schedules {
 public:
  explicit Schedules(Mismatch& mismatch) : mismatch_(mismatch) {}

  /// Takes each dict of the target, and remembers those whose objects hold an optimizer.
  void note_state(const std::string& name, const Dict& state);
  /// Takes each plain value of the target, and remembers the rates that schedulers last gave.
  void note_rates(const std::string& name, const Value& value);
  /// Must come before the schedulers' values are matched.
  void note_regrouping(Regrouping regrouping) { regroupings_.push_back(std::move(regrouping)); }

  /// Puts `saved` into the order of the target's groups if it has an item for each group. Notes a
  /// mismatch if that cannot be told. `own` is the target's value, or null.
  void follow(const std::string& name, const Value* own, Value& saved) const;
  /// Notes a mismatch for a scheduler's tensor that may have an element for each group.
  void check_tensor(const std::string& name, const Value& tensor) const;

  /// Whether the target seems to have one. Only warnings depend on this.
  bool has_scheduler() const;
  /// Whether the target's schedulers gave other rates than this one.
  bool was_set_by_hand(const Value& rate) const;

 private:
  struct Holder {
    std::string name;
    List optimizers;
    /// Whether it holds neither a model nor an optimizer's state.
    bool is_scheduler = false;
  };
  using Candidates = std::vector<const Regrouping*>;

  const Holder* holder_of(const std::string& name) const;
  Candidates candidates_for(const Holder* holder) const;
  std::optional<List> rearrange(const std::string& name, const List* own, const List& saved) const;
  void refuse(const std::string& name, const Regrouping& regrouping) const;

  Mismatch& mismatch_;
  std::vector<Holder> holders_;
  std::vector<Regrouping> regroupings_;
  List last_rates_;
  // Whether a name in the target says so.
  bool has_scheduler_ = false;
};

}  // namespace shardwright
