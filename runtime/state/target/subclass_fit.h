#pragma once

#include <string>
#include <string_view>

namespace shardwright {

/// The text for a side that has no tensor subclass, but a tensor.
inline constexpr const char* kPlainTensor = "a plain tensor";

/// A sentence that says why a saved tensor subclass does not fit the target's `name`, or empty if
/// it does. `wanted` has a line for each text (see shard/subclasses.h) that the target takes.
std::string find_subclass_misfit(const std::string& name, std::string_view wanted,
                                 std::string_view found);

}  // namespace shardwright
