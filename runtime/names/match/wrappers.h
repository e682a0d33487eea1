#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

/// The child under which DataParallel keeps a model. A model may also have a real child so named.
inline constexpr std::string_view kModuleComponent = "module";

/// Whether a component of a name can only be a wrapper's, as `_orig_mod` and FSDP's are.
bool is_certain_wrapper(std::string_view component);

/// Whether it may be one: those, and `module`.
bool may_be_wrapper(std::string_view component);

/// `name` without the components that wrappers add: `module`, `_orig_mod` and FSDP's. The last
/// component is never one.
std::string without_wrappers(std::string_view name);
/// The same for a module's or a subtree's path, whose last component may be one.
std::string bare_path(const std::string& path);

/// For each wanted name, the position of the saved name that stands for it: the same name, or one
/// that differs only by wrappers. No saved name is used twice, and nothing ambiguous is matched.
std::vector<std::optional<std::size_t>> match_through_wrappers(std::span<const std::string> wanted,
                                                               std::span<const std::string> saved);

}  // namespace shardwright
