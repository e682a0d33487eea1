#pragma once

#include "runtime/names/advice/mismatch.h"
#include "runtime/names/match/wrappers.h"
#include "runtime/names/policy/policy_rules.h"

// Learning-rate schedulers, and the hyperparameters that they set.
//
// A scheduler keeps lists with an item for each parameter group, by position, while optimizers are
// matched by name. So if the target's groups come in another order than the saved ones, those lists
// must be rearranged too. Start with Schedules, which does that. This folder uses advice/,
// optimizer/ and policy/.
namespace shardwright {

/// Which saved parameter group each group of a target optimizer has taken its settings from.
struct Regrouping {
  std::string optimizer;
  /// Whether the target has the optimizer itself, and not just its state dict.
  bool is_object = false;
  List saved_groups;
  /// For each group of the target, the position of its saved group. Nothing for a group that has
  /// only new parameters.
  Positions sources;

  bool changes_order() const;
};

/// Whether well-known schedulers keep a list with an item for each parameter group under this key.
bool is_setting_by_group(std::string_view key);

/// What a load knows of the schedulers in its target. The load first tells it what it finds,
/// through the `note_` methods, and then passes each saved value through follow().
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

  /// Whether the target seems to have a scheduler. Only warnings depend on this.
  bool has_scheduler() const;
  /// Whether the target's schedulers last gave other rates than this one, which its user must then
  /// have set.
  bool was_set_by_hand(const Value& rate) const;

 private:
  /// An object of the target that holds optimizers, such as a scheduler or a trainer.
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
  // Whether some name in the target mentions a scheduler.
  bool has_scheduler_ = false;
};

/// A warning for each hyperparameter that changes when `now` replaces `old`, which is at `name`.
/// What a scheduler changes as training goes on is not among them.
std::vector<std::string> describe_changed_hyperparameters(const std::string& name, const Value& old,
                                                          const Value& now,
                                                          const Schedules& schedules,
                                                          const PolicyRules& policy);

}  // namespace shardwright
