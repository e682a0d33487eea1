#pragma once

#include <shardwright/group.h>
#include <shardwright/module.h>

namespace shardwright {

/// Holds a module under the child "module", as PyTorch's wrappers do, and keeps its replicas on the
/// ranks of a group equal. It shares the ownership of the module. ShardedTensors are not replicas,
/// and are left alone.
class DataParallel : public Module {
 public:
  /// Collective. Gives every rank the parameters and buffers of rank 0.
  DataParallel(std::shared_ptr<Module> module, Group group);

  /// The wrapped module.
  std::shared_ptr<Module> module() const { return child("module"); }
  /// The ranks that hold its replicas.
  const Group& group() const { return group_; }

  /// Collective. Gives every rank the buffers of rank 0.
  void sync_buffers() const;
  /// Collective. Replaces each float32 or float64 Tensor in `gradients` by its mean over the ranks.
  void average_gradients(const Dict& gradients) const;

 protected:
  /// See Module::copy().
  std::shared_ptr<Module> copy() const override;

 private:
  Group group_;
};

}  // namespace shardwright
