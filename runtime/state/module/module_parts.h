#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include <shardwright/module.h>

// The C++ counterpart of torch.nn.Module, as far as checkpoints need one. Start with the public
// <shardwright/module.h>, which module.cpp implements. Loading a module is the job of
// state/target/match_module.cpp, which sees its insides through this header. data_parallel.cpp is
// the only file here that uses a group.
namespace shardwright {

/// What a Module holds, for the code that walks modules.
struct ModuleParts {
  /// By registration number, which is the order in which they run.
  template <class Hook>
  using Hooks = std::map<std::uint64_t, Hook>;

  static ModuleParts& of(const Module& module) { return *module.parts_; }

  Dict parameters;
  Dict buffers;
  /// The ShardedTensors, which reach the state dict through hooks, as in PyTorch.
  Dict sharded;
  std::set<std::string> unsaved_buffers;
  std::vector<std::pair<std::string, std::shared_ptr<Module>>> children;
  /// The names of all its tensors and children, which must differ.
  std::set<std::string> names;
  int version = 1;

  Hooks<Module::StateDictHook> state_dict_hooks;
  Hooks<Module::LoadPreHookWithModule> load_pre_hooks;
  Hooks<Module::LoadPostHook> load_post_hooks;
  std::uint64_t hooks_registered = 0;

  /// The parameters and persistent buffers, by their own names.
  Dict saved_tensors() const;
};

/// Calls `visit(path, module)` for `root`, whose path is empty, and all below it, parents first.
void for_each_module(const Module& root,
                     const std::function<void(const std::string&, const Module&)>& visit);

/// A module's path as hooks get it: with a dot, unless it is the root's.
inline std::string hook_prefix(const std::string& path) { return path.empty() ? path : path + "."; }

}  // namespace shardwright
