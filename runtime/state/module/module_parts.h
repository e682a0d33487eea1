#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include <shardwright/module.h>

namespace shardwright {

/// What a Module holds, for the code that walks modules.
struct ModuleParts {
  /// By registration number, which is the order in which they run.
  template <class Hook>
  using Hooks = std::map<std::uint64_t, Hook>;

  static ModuleParts& of(const Module& module) { return *module.parts_; }

  Dict parameters;
  Dict buffers;
  Dict sharded;
  std::set<std::string> unsaved_buffers;
  std::vector<std::pair<std::string, std::shared_ptr<Module>>> children;
  std::set<std::string> names;
  int version = 1;

  Hooks<Module::StateDictHook> state_dict_hooks;
  Hooks<Module::LoadPreHookWithModule> load_pre_hooks;
  Hooks<Module::LoadPostHook> load_post_hooks;
  std::uint64_t hooks_registered = 0;

  /// The Tensors that belong in a state dict, by their own names.
  Dict saved_tensors() const;
};

/// Calls `visit(path, module)` for `root`, whose path is empty, and all below it, parents first.
void for_each_module(const Module& root,
                     const std::function<void(const std::string&, const Module&)>& visit);

/// A module's path as hooks get it: with a dot, unless it is the root's.
inline std::string hook_prefix(const std::string& path) { return path.empty() ? path : path + "."; }

}  // namespace shardwright
