#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <shardwright/value.h>

namespace shardwright {

class Module;

/// What a load pre-hook works on. It lasts only for the call.
class LoadContext {
 public:
  /// The checkpoint's entries under `prefix`, by full name. Tensors are StoredTensors, not yet
  /// read. A hook may rename, remove and add entries, in-memory Tensors included.
  Dict& state_dict;
  /// The module's name and a dot, or empty for the root.
  const std::string& prefix;
  /// What the module's state-dict hooks stored, and its "version"; empty if the file has none.
  const Dict& metadata;
  /// Whether the policy makes missing and unexpected names errors.
  const bool strict;
  std::vector<std::string>& missing_keys;
  std::vector<std::string>& unexpected_keys;
  /// Any message here fails the load on every rank before a byte changes.
  std::vector<std::string>& errors;

  /// Asks that the entry `key`, as the module's last hook leaves it, be loaded into `target`, a
  /// Tensor or ShardedTensor. The requests of all hooks become one plan.
  const std::function<void(const std::string& key, const Value& target)> request;
  /// Reads a whole stored tensor now, on this rank, for a hook that must compute on it.
  const std::function<Tensor(const StoredTensor& stored)> read;
};

/// The names that a load, with its policy's leave, did not match.
struct IncompatibleKeys {
  std::vector<std::string> missing_keys;
  std::vector<std::string> unexpected_keys;
};

/// Removes a hook when asked. Dropping the handle leaves the hook in place, and it may outlive the
/// module.
class HookHandle {
 public:
  explicit HookHandle(std::function<void()> remove) : remove_(std::move(remove)) {}
  void remove() const { remove_(); }

 private:
  std::function<void()> remove_;
};

/// A tree of named parameters, buffers and children, with PyTorch's hooks in PyTorch's order. A
/// module owns its children and shares its tensors with their other handles. Hooks are given the
/// module when they run, so they need not capture it. Nothing here is collective.
class Module : public Stateful {
 public:
  /// Runs after the module and its children have added their entries to `state_dict`.
  using StateDictHook =
      std::function<void(Module&, Dict& state_dict, const std::string& prefix, Dict& metadata)>;
  /// Runs before the module's names are matched, and before its children's hooks.
  using LoadPreHook = std::function<void(LoadContext&)>;
  using LoadPreHookWithModule = std::function<void(Module&, LoadContext&)>;
  /// Runs once the bytes have landed, after the children's hooks.
  using LoadPostHook = std::function<void(Module&, const IncompatibleKeys&)>;

  Module();
  ~Module() override;
  Module& operator=(const Module&) = delete;

  // A name must be new in this module, not empty, and without dots.
  Tensor register_parameter(const std::string& name, Tensor tensor);
  /// A buffer with no elements takes the saved shape. One that is not persistent is never saved.
  Tensor register_buffer(const std::string& name, Tensor tensor, bool persistent = true);
  /// Adds a ShardedTensor as a parameter. The first one installs the built-in pair of hooks, which
  /// put the module's ShardedTensors into its state dict and rebuild them, with the sharding they
  /// have in this job, on load. One with no elements takes the saved shape.
  ShardedTensor register_sharded(const std::string& name, ShardedTensor tensor);
  template <std::derived_from<Module> M>
  std::shared_ptr<M> register_module(const std::string& name, std::shared_ptr<M> child) {
    add_child(name, child);
    return child;
  }

  // By dotted name. Each throws UsageError if there is no such thing.
  Tensor tensor(const std::string& name) const;
  ShardedTensor sharded(const std::string& name) const;
  std::shared_ptr<Module> child(const std::string& name) const;

  /// The Tensor and ShardedTensor parameters of the whole tree, by dotted name; tied ones once.
  Dict named_parameters() const;
  Dict named_buffers() const;

  /// Handles to the live tensors by dotted name, with each module's metadata under the attribute
  /// "_metadata".
  Dict state_dict() override;
  /// Copies values from a state dict in memory, through the hooks. Any mismatch is an error.
  void load_state_dict(const Dict& state) override;

  HookHandle register_state_dict_hook(StateDictHook hook);
  HookHandle register_load_pre_hook(LoadPreHook hook);
  HookHandle register_load_pre_hook(LoadPreHookWithModule hook);
  HookHandle register_load_post_hook(LoadPostHook hook);

  /// The "version" in this module's metadata, by which a pre-hook can tell an old checkpoint.
  void set_version(int version);

  /// A deep copy: new tensors with the same ties, and the same hooks, which then receive the copy.
  std::shared_ptr<Module> clone() const;

 protected:
  /// Shares tensors and children with `other`, for copy() alone.
  Module(const Module& other);
  /// A subclass that is to be cloned returns a copy of its own type. clone() then replaces the
  /// registered tensors and children, so such a class looks them up by name and keeps no handles.
  virtual std::shared_ptr<Module> copy() const;

 private:
  friend struct ModuleParts;
  void add_child(const std::string& name, std::shared_ptr<Module> child);

  std::shared_ptr<struct ModuleParts> parts_;
};

}  // namespace shardwright
