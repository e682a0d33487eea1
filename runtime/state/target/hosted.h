#pragma once

#include <shardwright/module.h>

// What a binding to another language puts into a load's target.
namespace shardwright {

/// What a hosted module's own loader works on. It lasts only for the call.
struct HostedLoad {
  /// The module's share of the checkpoint, unread, under the keys that the module uses.
  const Dict& state;
  /// What was saved of the submodule at a path.
  std::function<const Dict&(const std::string& path)> metadata;
  /// Asks that `target`, whose key is `key`, be filled from `source`: a tensor, which `state` had
  /// under `given_key` unless that is empty, or None if it is missing. The result does that at
  /// once, for a hook that cannot wait.
  std::function<std::function<void()>(const std::string& key, const Value& target,
                                      const std::string& given_key, const Value& source)>
      request;
  /// Reads a tensor of `state` now, on this rank, into one of its shape and dtype.
  std::function<void(const Value& source, const Value& target)> read;
  /// Fills every tensor of the load's target that has been matched so far, in any module or none.
  std::function<void()> catch_up;
  /// Whether the policy leaves a value as it is. `name` is its full name in the load's target.
  std::function<bool(const std::string& name)> keeps;
  /// Without the missing tensors that have been requested.
  IncompatibleKeys& keys;
  std::vector<std::string>& errors;
};

/// A module that runs its own hooks. It can only be loaded.
class HostedModule : public Stateful {
 public:
  /// Of its state dict.
  virtual std::vector<std::string> keys() const = 0;
  /// Of itself and its submodules.
  virtual std::vector<std::string> paths() const = 0;
  virtual void load(HostedLoad& load) = 0;

  Dict state_dict() final;
  void load_state_dict(const Dict& state) final;
};

}  // namespace shardwright
