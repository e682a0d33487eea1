#include "runtime/save/save.h"

#include "runtime/save/united_state.h"
#include "runtime/save/write_job.h"
#include "shard/any_tensor.h"

namespace shardwright {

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
