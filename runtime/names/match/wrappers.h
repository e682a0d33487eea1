#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// runtime/names works on names alone: it does no I/O, reads no payload, and talks to no other rank.
// It uses shard/, and a few plain headers of formats/. Its folders, from the bottom up:
//
// - match/: finds the saved name that stands for a wanted one.
// - advice/: words the report when names do not match.
// - optimizer/ and scales/: recognise optimizers, and the scales of quantised weights.
// - syntax/, rewrite/, rules/ and policy/: read a policy, and apply it to a catalog.
// - pairing/ and schedules/: decide what a target's optimizers and schedulers get.
// - export/: prepares a catalog for other tools.
//
// In match/, start with this file. A wrapper is a module such as DataParallel or the result of
// torch.compile, which holds the real model as a child and so adds a component to all its names.
// saved_index.h looks names up in a catalog, and target_attributes.h lists the hints that a binding
// can attach to a target.
namespace shardwright {

/// The child under which DataParallel keeps a model. A model may also have a real child so named.
inline constexpr std::string_view kModuleComponent = "module";

/// Whether a component of a name can only be a wrapper's, as `_orig_mod` and FSDP's are.
bool is_certain_wrapper(std::string_view component);

/// Whether a component may be a wrapper's: it is certain to be one, or it is `module`.
bool may_be_wrapper(std::string_view component);

/// `name` without the components that wrappers add: `module`, `_orig_mod` and FSDP's. The last
/// component is never one.
std::string without_wrappers(std::string_view name);
/// The same for many names, most of which have no wrapper and so need no copy. A result lasts as
/// long as both its argument and this object.
class BareNames {
 public:
  std::string_view operator()(std::string_view name);

 private:
  std::deque<std::string> kept_;
};
/// The same for a module's or a subtree's path, whose last component may be one.
std::string bare_path(const std::string& path);

/// How many `module`s start a name, not counting the other wrappers between them.
int leading_modules(std::string_view name);

/// Says that from byte `offset` of a name on, up to `count` `module`s in a row are wrappers.
struct ModuleRun {
  std::size_t offset;
  int count;
};
/// `name` without its certain wrappers, and without only those `module`s that `runs` covers.
std::string without_wrappers(std::string_view name, const std::vector<ModuleRun>& runs);

/// For each item of one list, the position of its counterpart in another, if it has one.
using Positions = std::vector<std::optional<std::size_t>>;

/// For each of `wanted`, which are distinct, the position of the saved name that stands for it: the
/// same name, or one that differs only by wrappers. No saved name is used twice, and nothing
/// ambiguous is matched.
Positions match_through_wrappers(const std::vector<std::string_view>& wanted,
                                 const std::vector<std::string_view>& saved);

}  // namespace shardwright
