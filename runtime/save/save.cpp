#include "runtime/save/save.h"

#include "runtime/save/united_state.h"
#include "runtime/save/write_job.h"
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

SaveReport save_state(FileSystem& files, const std::function<Dict()>& state,
                      const std::string& path, const SaveOptions& options) {
  const Stopwatch stopwatch;
  Communicator& group = options.group.communicator();
  const std::unique_ptr<Engine> engine =
      start_engine(group, files, options.memory, options.threads, true);

  WriteRequest request{path, {}, group.size()};
  UnitedState united(group, *engine, state, [&](std::size_t, const UnitedTensor& tensor) {
    // A rank is never asked for the elements of a tensor that it does not have.
    EntryPtr entry = tensor.own.is<None>() ? tensor.note : entry_of(tensor.own);
    request.shardings.emplace(entry.get(), tensor.note->sharding);
    return entry;
  });
  const ReplicaFaults faults = united.compare_replicas(group, *engine);
  faults.require_only_buffers("save");
  request.replicated = find_replicated(group, united, faults);
  request.catalog.root = std::move(united.root);

  SaveReport report = write_checkpoint(files, *engine, request, options, Holders::rank_of_shard);
  report.differing_buffers = faults.buffers;
  faults.warn(report.warnings);
  report.seconds = stopwatch.seconds();
  return report;
}

SaveReport save(const Dict& state, const std::string& path, const SaveOptions& options) {
  return save_state(
      local_file_system(), [&] { return state; }, path, options);
}

SaveReport save(Stateful& source, const std::string& path, const SaveOptions& options) {
  return save_state(
      local_file_system(), [&] { return source.state_dict(); }, path, options);
}

}  // namespace shardwright
