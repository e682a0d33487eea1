#pragma once

#include <shardwright/module.h>

// A hosted module is one that lives in another language, such as a torch.nn.Module. Its binding
// puts a HostedModule into the target. The load hands that its share of the checkpoint, unread, and
// the module's own loader then says which tensor is to be filled from which.
namespace shardwright {

/// What a hosted module's own loader works on. It lasts only for the call.
struct HostedLoad {
  /// The module's share of the checkpoint, unread, under the keys that the module uses.
  const Dict& state;
  /// The saved metadata of the submodule at a path.
  std::function<const Dict&(const std::string& path)> metadata;
  /// Asks that `target`, whose key is `key`, be filled from `source`. That is a tensor, or None if
  /// it is missing. `given_key` is the key under which `state` had it, or empty if a hook made it.
  /// The tensor is filled later, with all others. A hook that cannot wait calls the function that
  /// this returns.
  std::function<std::function<void()>(const std::string& key, const Value& target,
                                      const std::string& given_key, const Value& source)>
      request;
  /// Reads a tensor of `state` now, on this rank, into one of its shape and dtype.
  std::function<void(const Value& source, const Value& target)> read;
  /// Fills every tensor of the load's target that has been matched so far, in any module or none.
  std::function<void()> catch_up;
  /// Whether the policy leaves a value as it is. `name` is its full name in the load's target.
  std::function<bool(const std::string& name)> keeps;
  /// For the module to fill. It leaves out the missing tensors that it has passed to `request`.
  IncompatibleKeys& keys;
  std::vector<std::string>& errors;
};

/// A module that runs its own hooks. It can only be loaded.
class HostedModule : public Stateful {
 public:
  /// The keys of its state dict.
  virtual std::vector<std::string> keys() const = 0;
  /// Those under which it wants what is stored, even if that is quantised: matrices of bytes, and
  /// whatever a load hook gets to see.
  virtual std::vector<std::string> keys_taken_as_stored() const = 0;
  /// The paths of itself and its submodules.
  virtual std::vector<std::string> paths() const = 0;
  /// Runs the module's own loader.
  virtual void load(HostedLoad& load) = 0;

  /// These two throw UsageError.
  Dict state_dict() final;
  void load_state_dict(const Dict& state) final;
};

}  // namespace shardwright
