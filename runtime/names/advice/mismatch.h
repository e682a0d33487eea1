#pragma once

#include <string>
#include <vector>

#include "runtime/names/advice/name_groups.h"
#include "shard/catalog.h"

// Advice for a user whose names do not match. Start here: a load collects what is wrong in a
// Mismatch, and describe_mismatch() turns that into a report of one screen. It folds thousands of
// names into a few lines (name_groups.h), finds the names that were probably meant (nearest.h), and
// suggests the rule that would help (prefix_advice.h). Advice is only ever shown, never applied.
// This folder uses only match/.
namespace shardwright {

/// A name on one side of a load.
struct DescribedName {
  std::string name;
  std::string form;  ///< Such as "float32 [4, 8]", or "int" for a plain value.
};

/// A name that both sides have, in forms that do not fit.
struct Misfit {
  std::string name;        ///< In the target.
  std::string saved_name;  ///< After the policy; differs from `name` only by wrappers.
  std::string wanted;      ///< The target's form.
  std::string found;       ///< The checkpoint's form.
  std::string advice;      ///< What would make it load; may be empty.
};

/// Everything that keeps a checkpoint from loading into a target.
struct Mismatch {
  std::vector<DescribedName> missing;     ///< Target names that the checkpoint lacks.
  std::vector<DescribedName> unexpected;  ///< Checkpoint names, after the policy, that none wants.
  std::vector<Misfit> misfits;
  std::vector<std::string> other;  ///< Whole sentences, such as hooks' errors.

  bool empty() const {
    return missing.empty() && unexpected.empty() && misfits.empty() && other.empty();
  }
};

/// One report that fits a screen however many names there are. `catalog` is the checkpoint at
/// `path` after the policy: it supplies nearest counterparts and the rules that made them.
std::string describe_mismatch(const Mismatch& mismatch, const Catalog& catalog,
                              const std::string& path);

}  // namespace shardwright
