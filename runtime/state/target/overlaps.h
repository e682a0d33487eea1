#pragma once

#include <list>
#include <string>

#include "runtime/state/target/matching.h"

// Targets whose elements share memory, so that filling one element may undo another.
namespace shardwright {

class Job;

/// Throws UsageError if two elements of `target` lie at one address, as after `expand` or `unfold`.
void require_distinct_elements(const Tensor& target, const std::string& name);

/// Collective, once `bindings` have been filled. Targets that may share memory without being tied,
/// such as a flat buffer and its slices, are compared with the checkpoint at `path`. Throws
/// MismatchError if one has been overwritten with other values.
void require_overlaps_agree(Job& job, const std::list<Binding>& bindings, const std::string& path);

}  // namespace shardwright
