#pragma once

#include <optional>
#include <vector>

#include "formats/common/payload_reader.h"
#include "shard/entry.h"

namespace shardwright::frameworks {

/// Which of a model's weights each master weight stands for, by position in `weights`.
struct MasterPairing {
  /// For each master of each group; nothing where that cannot be told.
  std::vector<std::vector<std::optional<std::size_t>>> owners;
  /// The weights that may belong to one of those.
  std::vector<std::size_t> contested;
};

/// For a file that does not name its master weights. A weight is its master, rounded, so this reads
/// a sample of each. Weights that are equal are told apart by their order, which must be the
/// model's, provided that the rest of their group keeps that order.
MasterPairing pair_master_weights(PayloadReader& payload,
                                  const std::vector<std::vector<EntryPtr>>& groups,
                                  const std::vector<EntryPtr>& weights);

}  // namespace shardwright::frameworks
