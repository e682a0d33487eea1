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
  /// The module's names that the checkpoint lacks, so far. A hook may add or remove names.
  std::vector<std::string>& missing_keys;
  /// The checkpoint's names that the module has no use for, so far. A hook may add or remove names.
  std::vector<std::string>& unexpected_keys;
  /// Any message here fails the load on every rank before a byte changes.
  std::vector<std::string>& errors;

  /// Asks that the entry `key`, as the module's last hook leaves it, be loaded into `target`, a
  /// Tensor or ShardedTensor. The requests of all hooks become one plan.
  const std::function<void(const std::string& key, const Value& target)> request;
  /// Reads a whole stored tensor now, on this rank, for a hook that must compute on it.
  const std::function<Tensor(const StoredTensor& stored)> read;
};

/// The names that a load did not match, where its policy allowed that.
struct IncompatibleKeys {
  /// The module's names that the checkpoint lacks.
  std::vector<std::string> missing_keys;
  /// The checkpoint's names that the module has no use for.
  std::vector<std::string> unexpected_keys;
};

/// Removes a hook when asked. Dropping the handle leaves the hook in place, and it may outlive the
/// module.
class HookHandle {
 public:
  /// For the library's own use: the `register_` methods of Module return handles.
  explicit HookHandle(std::function<void()> remove) : remove_(std::move(remove)) {}
  /// Removes the hook. Does nothing if the hook or its module is gone.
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
  /// A LoadPreHook that also gets its module.
  using LoadPreHookWithModule = std::function<void(Module&, LoadContext&)>;
  /// Runs once the tensors have been filled, after the children's hooks.
  using LoadPostHook = std::function<void(Module&, const IncompatibleKeys&)>;

  /// A module with no parameters, buffers or children.
  Module();
  ~Module() override;
  Module& operator=(const Module&) = delete;

  /// Adds a parameter, and returns it. Here and in the other `register_` methods, the name must be
  /// new in this module, not empty, and without dots.
  Tensor register_parameter(const std::string& name, Tensor tensor);
  /// Adds a buffer, and returns it. A buffer with no elements takes the saved shape on load. One
  /// that is not persistent is never saved.
  Tensor register_buffer(const std::string& name, Tensor tensor, bool persistent = true);
  /// Adds a ShardedTensor as a parameter. The first one installs the built-in pair of hooks, which
  /// put the module's ShardedTensors into its state dict and rebuild them, with the sharding they
  /// have in this job, on load. One with no elements takes the saved shape.
  ShardedTensor register_sharded(const std::string& name, ShardedTensor tensor);
  /// Adds a child module, and returns it.
  template <std::derived_from<Module> M>
  std::shared_ptr<M> register_module(const std::string& name, std::shared_ptr<M> child) {
    add_child(name, child);
    return child;
  }

  /// The parameter or buffer with this dotted name. Throws UsageError if there is none.
  Tensor tensor(const std::string& name) const;
  /// The ShardedTensor with this dotted name. Throws UsageError if there is none.
  ShardedTensor sharded(const std::string& name) const;
  /// The module with this dotted name. Throws UsageError if there is none.
  std::shared_ptr<Module> child(const std::string& name) const;

  /// The Tensor and ShardedTensor parameters of the whole tree, by dotted name; tied ones once.
  Dict named_parameters() const;
  /// The buffers of the whole tree, by dotted name; tied ones once.
  Dict named_buffers() const;

  /// Handles to the live tensors by dotted name, with each module's metadata under the attribute
  /// "_metadata".
  Dict state_dict() override;
  /// Copies values from a state dict in memory, through the hooks. Any mismatch is an error.
  void load_state_dict(const Dict& state) override;

  /// Adds a hook to state_dict(), and so to every save. Hooks run in the order of registration.
  HookHandle register_state_dict_hook(StateDictHook hook);
  /// Adds a hook that a load runs before it matches this module's names.
  HookHandle register_load_pre_hook(LoadPreHook hook);
  /// The same, for a hook that takes the module too.
  HookHandle register_load_pre_hook(LoadPreHookWithModule hook);
  /// Adds a hook that a load runs once the tensors have been filled.
  HookHandle register_load_post_hook(LoadPostHook hook);

  /// Sets the "version" that is saved in this module's metadata, by which a pre-hook can tell an
  /// old checkpoint. The default is 1.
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
