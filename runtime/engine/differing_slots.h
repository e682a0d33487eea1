#pragma once

#include "runtime/engine/job.h"

namespace shardwright {

/// The same box of two entries of one dtype and shape.
struct SlotPair {
  EntryPtr first;
  EntryPtr second;
  Box box;
};

/// Collective; each rank has pairs of its own. For each, whether the two differ, going by their
/// CRC-32s as all comparisons of copies do.
std::vector<bool> find_differing(Job& job, const std::vector<SlotPair>& pairs);

/// The same for pairs that all ranks list alike. Each rank takes an equal part of every pair, and
/// all get the same answer.
std::vector<bool> find_differing_together(Job& job, const std::vector<SlotPair>& pairs);

}  // namespace shardwright
