#pragma once

#include "runtime/jobs/write/rank_layouts.h"

namespace shardwright {

/// What all bytes of a write's files are made from. Two writes with the same digest write the same
/// bytes, whatever their options and their numbers of ranks.
struct PlanDigest {
  /// Empty if that cannot be told, as for a source that has no version.
  std::string digest;
  /// The files of the source, by path.
  FileVersions sources;
};

/// Collective. Only rank 0 gets the result. It must come before any payload is read, so that a file
/// that changes later never passes for the one that was read.
PlanDigest digest_plan(RankLayouts& layouts);

}  // namespace shardwright
