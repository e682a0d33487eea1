#include "runtime/save/save_plan.h"

#include "runtime/save/united_state.h"
#include "shard/any_tensor.h"

namespace shardwright {
namespace {

// Collective. The tensors that every rank holds whole, and alike.
std::unordered_set<const Entry*> find_replicated(Communicator& group, const UnitedState& united,
                                                 const ReplicaFaults& faults) {
  const std::unordered_set<std::string_view> differing(faults.buffers.begin(),
                                                       faults.buffers.end());
  const auto mark_own = [&] {
    std::string marks;
    for (const UnitedTensor& tensor : united.tensors) {
      const std::vector<LocalShard> shards = tensor.own_shards();
      const bool is_whole = shards.size() == 1 && shards[0].box.shape == tensor.note->shape;
      // On one rank, only its type tells a sharded tensor from a replica.
      marks += is_whole && !differing.contains(tensor.name) &&
                       (group.size() > 1 || tensor.own.is<Tensor>() || tensor.note->shape.empty())
                   ? '1'
                   : '0';
    }
    return marks;
  };
  const std::string everywhere =
      group.round("comparing replicas", mark_own, [](std::vector<std::string>& marks) {
        for (const std::string& of_rank : marks) {
          for (std::size_t i = 0; i < of_rank.size(); ++i)
            marks[0][i] = std::min(marks[0][i], of_rank[i]);
        }
        return marks[0];
      });
  std::unordered_set<const Entry*> replicated;
  for (std::size_t i = 0; i < everywhere.size(); ++i) {
    if (everywhere[i] == '1') replicated.insert(united.tensors[i].entry.get());
  }
  return replicated;
}

}  // namespace

SaveMemory& SaveMemory::of(const Group& group) {
  thread_local SaveMemory of_lone_groups;
  if (group.size() == 1) return of_lone_groups;
  std::shared_ptr<SaveMemory>& memory = group.communicator().save_memory();
  if (!memory) memory = std::make_shared<SaveMemory>();
  return *memory;
}

SavePlan plan_save(const SaveTask& task, Engine& engine) {
  Communicator& group = task.options.group.communicator();
  SavePlan plan{{task.path, {}, group.size()}};
  const auto make_entry = [&](std::size_t, const UnitedTensor& tensor) {
    // A rank is never asked for the elements of a tensor that it does not have.
    EntryPtr entry = tensor.own.is<None>() ? tensor.note : entry_of(tensor.own);
    plan.request.shardings.emplace(entry.get(), tensor.note->sharding);
    return entry;
  };
  UnitedState united(group, engine, task.state, make_entry,
                     &SaveMemory::of(task.options.group).union_cache);
  const ReplicaFaults faults = united.compare_replicas(group, engine);
  faults.require_only_buffers("save");
  plan.request.replicated = find_replicated(group, united, faults);
  plan.request.catalog.root = std::move(united.root);
  plan.report.differing_buffers = faults.buffers;
  plan.report.reused_plan = united.is_reused;
  faults.warn(plan.report.warnings);
  return plan;
}

}  // namespace shardwright
