#pragma once

// For GoogleTest programs that run on several ranks. Linking shardwright::testing supplies main(),
// which initialises and finalises MPI; docs/reference/test-kit.md has the rest.

#include <gtest/gtest.h>

#include <chrono>
#include <string>

#include <shardwright/checkpoint.h>

namespace shardwright {

/// Collective, with the same result on every rank. Whether two states have the same names, dtypes,
/// shapes, bits and plain values, whatever their shardings and devices. Replicas that differ within
/// a state count as a difference.
::testing::AssertionResult states_equal(const Dict& first, const Dict& second,
                                        const Group& group = Group::world());

/// Collective. The same for a state and a checkpoint of any format, to which `policy` applies.
/// Throws if the checkpoint cannot be read.
::testing::AssertionResult equals_checkpoint(const Dict& state, const std::string& path,
                                             const Group& group = Group::world(),
                                             const Policy& policy = {});

/// Gives the running test this long, from now, before the job is ended. Call it on every rank.
void set_test_deadline(std::chrono::milliseconds from_now);

}  // namespace shardwright
