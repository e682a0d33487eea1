#pragma once

#include <functional>
#include <list>
#include <string>
#include <vector>

#include <shardwright/report.h>

#include "runtime/names/match/mismatch.h"
#include "runtime/names/policy/policy_rules.h"
#include "runtime/state/target/allocator.h"

namespace shardwright {

/// A tensor of the target and what the checkpoint has for it.
struct Binding {
  std::string name;
  /// After the policy.
  std::string saved_name;
  Value target;
  /// Null if the checkpoint has nothing.
  EntryPtr entry;
  /// A tensor of the saved shape that is to take the target's place, or None.
  Value resized;
  /// For a later name of a tied tensor, the binding that loads it. This one is only compared.
  const Binding* tied_to = nullptr;
  /// Whether a hook has had it filled already.
  bool is_loaded = false;

  const Value& destination() const { return resized.is<None>() ? target : resized; }
};

/// A leaf of the checkpoint that this rank does not want.
struct Leftover {
  enum Standing : char {
    unexpected,   ///< An error, unless the policy allows it.
    unused,       ///< It lies beside what the target names, or is no tensor.
    handed_over,  ///< An object gets it without having declared it.
    handed_over_with_warning,
  };
  DescribedName described;
  Standing standing = unexpected;
};

/// How one rank's target meets a catalog. Making one changes nothing in the target, hooks aside.
struct Matching {
  std::list<Binding> bindings;
  std::vector<Leftover> leftovers;
  /// Names after the policy, of the leaves that this rank wants.
  std::vector<std::string> taken;
  /// Without `unexpected`, which takes all ranks to tell.
  Mismatch mismatch;
  LoadReport report;
  /// Saved foreign objects that are to take the place of other values, by name.
  std::vector<std::pair<std::string, Value>> new_records;
  /// To run in order once the bytes have landed: they replace plain values and call post-hooks.
  std::vector<std::function<void()>> finishers;
};

/// How tensors are read while names are still being matched.
enum class EarlyRead {
  alone,        ///< By this rank, which must see their files.
  with_others,  ///< Other ranks may take part, and be waited for.
};

struct MatchContext {
  const Catalog& catalog;
  const PolicyRules& policy;
  int rank = 0;
  int world_size = 1;
  /// Fills a tensor at once, for a hook.
  std::function<void(const Entry&, const Value& tensor)> fill;
  Allocator* allocator = &Allocator::standard();
  /// Fills checked bindings at once, and installs those that were resized.
  std::function<void(std::list<Binding>, EarlyRead)> fill_bindings;
};

/// What is loaded into: one of these, which must outlive the Matching.
struct Target {
  Dict* state = nullptr;
  Stateful* object = nullptr;
  /// Becomes the whole checkpoint, in new memory.
  Value* whole = nullptr;
  Allocator* allocator = &Allocator::standard();
  /// Whether it should want all that was saved, as in a resume.
  bool warns_of_unused = false;
};

/// Pairs names and runs the pre-hooks, then checks shapes, dtypes and ties.
Matching match_target(const Target& target, const MatchContext& context);

/// Settles each binding as kept, missing, misfit, tied or ready, leaving only the last two, with
/// entries cast to their targets' dtypes.
void check_bindings(Matching& matching, const MatchContext& context);

/// Records a name that the checkpoint lacks, as the policy says.
void note_missing(DescribedName missing, Matching& matching, const PolicyRules& policy);

}  // namespace shardwright
