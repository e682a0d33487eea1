#pragma once

// runtime/jobs/diff/ compares two checkpoints or live states. Start with diff_sides(), below: it
// makes a tree of each side, pairs their leaves by name, and streams the tensors that both have.

#include <optional>
#include <string>
#include <vector>

#include <shardwright/audit.h>

#include "formats/store/stores.h"

namespace shardwright {

/// A checkpoint, or the state that the ranks hold between them.
struct DiffSide {
  std::string path;
  /// This rank's part. If it is set, `path` is not used.
  std::optional<Dict> state;
  /// The same state under the names that some formats give it. Against a checkpoint, the one of the
  /// two that fits better is compared.
  std::optional<Dict> without_wrappers;
};

/// Collective. diff(), for any two sides. The policy applies to the first that is a checkpoint.
DiffReport diff_sides(const DiffSide& first, const DiffSide& second, const DiffOptions& options,
                      Stores stores = {});

struct DescribedDifference {
  /// Empty if the ranks could not even unite their states.
  std::string name;
  std::string sentence;
};

/// Collective. The same as a sentence for each difference. With a live side, ranks that disagree
/// about their state count as a difference too, and are no error.
std::vector<DescribedDifference> describe_differences(const DiffSide& first, const DiffSide& second,
                                                      const DiffOptions& options);

}  // namespace shardwright
