#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

namespace shardwright {

/// The positions of at most `count` candidates that resemble `name`, nearest first. Those for
/// which `preferred` holds count as a little nearer. Takes one pass over the candidates.
std::vector<std::size_t> nearest_names(std::string_view name,
                                       std::span<const std::string_view> candidates,
                                       std::size_t count,
                                       const std::function<bool(std::size_t)>& preferred = {});

/// The same for a pattern or regex, whose words need only resemble part of a name.
std::vector<std::size_t> nearest_to_pattern(std::string_view pattern,
                                            std::span<const std::string_view> candidates,
                                            std::size_t count);

}  // namespace shardwright
