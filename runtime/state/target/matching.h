#pragma once

#include <functional>
#include <list>
#include <string>
#include <vector>

#include <shardwright/report.h>

#include "runtime/names/advice/mismatch.h"
#include "runtime/names/policy/policy_rules.h"
#include "runtime/state/target/allocator.h"

// Matching a catalog to the state that it is loaded into. Start here.
//
// match_target() walks the target and the catalog by name, and produces a Matching: a Binding for
// each tensor to fill, a finisher for each plain value to replace, and all that does not fit. It
// changes nothing in the target, so a load that fails here leaves it as it was. The load
// (runtime/jobs/load) then lets the ranks agree, fills the bindings, and runs the finishers. The
// one exception is a module's hook that must see tensors loaded: see match_module.cpp.
//
// match_target.cpp drives the rest: modules and their hooks (match_module.h), optimizers
// (match_optimizer.h), plain values (replacer.h), objects whose keys change as they train
// (growing_state.h), and the saved leaves that nothing wanted (leftovers.h).
//
// This folder uses runtime/names and state/module. It runs on each rank by itself, and reads only
// through the callbacks of a MatchContext.
namespace shardwright {

/// A tensor of the target and what the checkpoint has for it.
struct Binding {
  std::string name;
  /// The name in the checkpoint, after the policy.
  std::string saved_name;
  Value target;
  /// Null if the checkpoint has nothing.
  EntryPtr entry;
  /// A tensor of the saved shape that is to take the target's place, or null.
  std::shared_ptr<const Value> resized;
  /// For a later name of a tied tensor, the binding that loads it. This one is only compared.
  const Binding* tied_to = nullptr;
  /// Whether a hook has had it filled already.
  bool is_loaded = false;

  const Value& destination() const { return resized ? *resized : target; }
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

/// The result of matching one rank's target to a catalog.
struct Matching {
  std::list<Binding> bindings;
  std::vector<Leftover> leftovers;
  /// The names, after the policy, of the leaves that this rank wants.
  std::vector<std::string> taken;
  /// Its `unexpected` is still empty, since a name is unexpected only if no rank wants it.
  Mismatch mismatch;
  LoadReport report;
  /// Saved foreign objects that are to take the place of other values, by name.
  std::vector<std::pair<std::string, Value>> new_records;
  /// To run in order once the tensors have been filled: they replace plain values and call
  /// post-hooks.
  std::vector<std::function<void()>> finishers;
};

/// How tensors are read while names are still being matched.
enum class EarlyRead {
  alone,        ///< By this rank, which must see their files.
  with_others,  ///< Other ranks may take part, and be waited for.
};

/// What a target is matched against, and how hooks can read. The callbacks may be empty if the
/// target has no modules.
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
  /// Whether saved leaves that it does not want deserve a warning, as they do in a resume.
  bool warns_of_unused = false;
};

/// Pairs names and runs the pre-hooks, then checks shapes, dtypes and ties.
Matching match_target(const Target& target, const MatchContext& context);

/// Checks each binding's shape and dtype, and finds the tied ones. Those that are kept, missing or
/// do not fit are reported and removed. The others get entries that are cast to their targets'
/// dtypes.
void check_bindings(Matching& matching, const MatchContext& context);

/// Throws UsageError if two elements of `target` lie at one address, as after `expand` or `unfold`.
void require_distinct_elements(const Tensor& target, const std::string& name);

/// Records a name that the checkpoint lacks, as the policy says.
void note_missing(DescribedName missing, Matching& matching, const PolicyRules& policy);

/// A target with the names of the tensors of `root`, each replaced by `make(name, entry)`. Tied
/// names stay tied, and plain values that stand beside tensors in dicts are left out.
Dict target_like(const Value& root,
                 const std::function<Value(const std::string&, const EntryPtr&)>& make);

}  // namespace shardwright
