// Resharding is a load whose checkpoint is the ranks' own memory: a LiveState stands for the
// catalog, and the engine's exchange moves the bytes.
#include <shardwright/reshard.h>

#include "runtime/jobs/load/load.h"
#include "runtime/state/union/live_state.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

LoadReport copy_into(const Target& target, const std::function<Dict()>& source,
                     const LoadOptions& options) {
  std::optional<LiveState> live;
  ReplicaFaults faults;
  const auto open = [&](Job& job) {
    live.emplace(job, source);
    if (options.verify) faults = live->compare_replicas();
    faults.require_only_buffers("copy the state");
    return Catalog{live->root(), "memory"};
  };
  LoadReport report = load_catalog({}, open, target, "the source state", options);
  faults.warn(report.warnings);
  return report;
}

// Collective. Fills what `make_target` gives for the one tensor that the ranks hold between them.
// Either may be None on a rank that has no part in it.
Value move_tensor(const Group& group, const std::function<Value()>& source,
                  const std::function<Value(const Entry&)>& make_target) {
  Job job(group.communicator());
  const LiveState live(job, [&] {
    const Value own = source();
    return own.is<None>() ? Dict() : Dict{{std::string(kBareTensorName), own}};
  });
  live.compare_replicas().require_only_buffers("reshard");
  Value target;
  job.run(job.prepare([&] {
    const EntryPtr entry = entry_of(live.root().as<Dict>().at(std::string(kBareTensorName)));
    target = make_target(*entry);
    std::vector<Piece> pieces;
    job.engine().collect(*entry, target, pieces);
    return pieces;
  }));
  return target;
}

void require_rank(int rank, const Group& group) {
  if (rank < 0 || rank >= group.size())
    fail<UsageError>("there is no rank {} in a group of {}", rank, group.size());
}

ShardedTensor allocate_like(const Entry& entry, const Sharding& sharding, const Group& group,
                            Device device) {
  if (sharding.is_regular()) {
    for (const int rank : sharding.mesh().ranks()) require_rank(rank, group);
  } else {
    for (const RankBox& shard : sharding.shards()) require_rank(shard.rank, group);
  }
  ShardedTensor made =
      ShardedTensor::empty(entry.shape, entry.dtype, sharding, group.rank(), device);
  made.set_role(entry.role);
  return made;
}

std::vector<std::string> find_differing_replicas(const std::function<Dict()>& state,
                                                 const Group& group) {
  Communicator& communicator = group.communicator();
  Job job(communicator);
  const UnitedState united(communicator, job.engine(), state,
                           [](std::size_t, const UnitedTensor& tensor) { return tensor.note; });
  return united.compare_replicas(communicator, job.engine()).names();
}

}  // namespace

ShardedTensor reshard(const ShardedTensor& tensor, const Sharding& sharding, const Group& group) {
  const auto make_target = [&](const Entry& entry) {
    return allocate_like(entry, sharding, group, tensor.device());
  };
  return move_tensor(
             group, [&] { return tensor; }, make_target)
      .as<ShardedTensor>();
}

Tensor gather(const ShardedTensor& tensor, const Group& group) {
  return *gather(tensor, group, group.rank());
}

std::optional<Tensor> gather(const ShardedTensor& tensor, const Group& group, int root) {
  const Value whole = move_tensor(
      group, [&] { return tensor; },
      [&](const Entry& entry) {
        require_rank(root, group);
        return group.rank() == root
                   ? Value(Tensor::empty(entry.shape, entry.dtype, tensor.device()))
                   : Value();
      });
  return whole.is<None>() ? std::nullopt : std::optional(whole.as<Tensor>());
}

ShardedTensor scatter(const Tensor& whole, const Sharding& sharding, const Group& group, int root) {
  const auto source = [&] {
    require_rank(root, group);
    return group.rank() == root ? Value(whole) : Value();
  };
  const auto make_target = [&](const Entry& entry) {
    return allocate_like(entry, sharding, group, whole.device());
  };
  return move_tensor(group, source, make_target).as<ShardedTensor>();
}

LoadReport copy_state(Dict& target, const Dict& source, const LoadOptions& options) {
  return copy_into(
      {&target, nullptr}, [&] { return source; }, options);
}

LoadReport copy_state(Stateful& target, Stateful& source, const LoadOptions& options) {
  return copy_into(
      {nullptr, &target}, [&] { return source.state_dict(); }, options);
}

std::vector<std::string> differing_replicas(const Dict& state, const Group& group) {
  return find_differing_replicas([&] { return state; }, group);
}

std::vector<std::string> differing_replicas(Stateful& source, const Group& group) {
  return find_differing_replicas([&] { return source.state_dict(); }, group);
}

}  // namespace shardwright
