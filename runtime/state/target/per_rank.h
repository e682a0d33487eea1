#pragma once

#include <string>

#include "runtime/state/target/replacer.h"

namespace shardwright {

/// How the values that a PerRank was saved with relate to the ranks that now load it.
struct PerRankFit {
  /// `by_rank` is the saved dict.
  PerRankFit(const PerRank& target, const Dict& by_rank, int rank, int world_size);

  /// Of this rank, and of all: their positions along the mesh, or else their ranks.
  int position = 0;
  int positions = 0;
  /// Whether each position has exactly one saved value that belongs to it.
  bool is_exact = false;
  /// For messages, such as "4 ranks" or "2 positions along a mesh".
  std::string saved_by;
  std::string loaded_by;
};

/// For a PerRank `target` whose fit is not exact. It is redistributed if it says how, or else kept
/// if the policy allows that. Otherwise this notes a misfit.
void match_other_number(const std::string& name, Value& target, const std::string& saved_name,
                        const Dict& by_rank, const PerRankFit& fit, const MatchContext& context,
                        MatchResults& results);

}  // namespace shardwright
