#pragma once

#include <shardwright/value.h>

#include "shard/fail.h"

// What a binding can tell match_optimizer() about the state that an optimizer does not have yet.
// Each hint is an attribute of the optimizer's dict, like those of match/target_attributes.h.
namespace shardwright {

namespace attribute {

/// A list of the positions of the parameters whose state only other ranks hold.
inline constexpr const char* kHeldElsewhere = "shardwright.held_elsewhere";

/// A SubclassMaker.
inline constexpr const char* kSubclassMaker = "shardwright.subclass_maker";

}  // namespace attribute

/// Makes state that is a tensor subclass. Its class must not come from a checkpoint, so only the
/// optimizer can say what it is. This derives from Stateful so that a Value can hold it.
class SubclassMaker : public Stateful {
 public:
  /// The parts, in new memory, of what the parameter at `position` has under `key` in its state.
  /// If the optimizer would have no subclass there, a clause that says why not. `saved` is
  /// the text of the checkpoint's subclass, by which the maker chooses among its own forms.
  virtual Value make(std::size_t position, const std::string& key, const std::string& saved) = 0;

  Dict state_dict() final { fail<UsageError>("a hint has no state"); }
  void load_state_dict(const Dict& /*state*/) final { state_dict(); }
};

}  // namespace shardwright
