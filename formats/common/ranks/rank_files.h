#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// The names of files that the ranks of a job wrote, one each.
namespace shardwright {

/// `name` with a `*` for each number in it.
std::string without_numbers(std::string_view name);

/// Orders paths that differ in just one number by it. Throws a FormatError that starts with
/// `origin` if they differ in any other way, or unless the numbers count up from `first`.
std::vector<std::string> in_rank_order(const std::vector<std::string>& paths,
                                       std::string_view origin, std::int64_t first = 0);
[[noreturn]] void fail_missing_rank(std::string_view origin, std::int64_t rank,
                                    std::string_view why);

}  // namespace shardwright
