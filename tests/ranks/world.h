#pragma once

#include <shardwright/checkpoint.h>

namespace shardwright::test {

/// Where this rank's tensors live. Each program that links the suites defines it.
Device test_device();

inline int rank() { return Group::world().rank(); }
inline int ranks() { return Group::world().size(); }
inline bool is_last_rank() { return rank() == ranks() - 1; }

/// Collective. The same unused path on every rank, in a folder that is removed at exit.
std::string shared_path(const std::string& name = "checkpoint");

/// Collective.
std::int64_t sum_over_ranks(std::int64_t own);

inline LoadOptions loading() { return {.group = Group::world()}; }
inline SaveOptions saving(const std::string& format = "hdf5") {
  return {.group = Group::world(), .format = format, .sync = false};
}

}  // namespace shardwright::test
