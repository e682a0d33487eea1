#include "runtime/jobs/save/save.h"

#include "runtime/jobs/save/background_save.h"
#include "runtime/jobs/save/save_plan.h"
#include "runtime/jobs/save/save_policy.h"

namespace shardwright {
namespace {

Job start_saving(const SaveTask& task) {
  const SaveOptions& options = task.options;
  BackgroundSave::finish_pending(options.group, task.path);
  return Job(options.group.communicator(), task.stores,
             {.memory = options.memory, .threads = options.threads, .paths = {task.path}});
}

SaveTask task_for(std::function<Dict()> state, const std::string& path,
                  const SaveOptions& options) {
  return {{}, std::move(state), path, options};
}

}  // namespace

SaveReport save_now(const SaveTask& task) {
  const Stopwatch stopwatch;
  Job job = start_saving(task);
  SavePlan plan = plan_save(task, job.engine(), SaveMemory::of(task.options.group).union_cache);
  apply_policies(task, plan, job);
  SaveReport report = prepare_write(task, job, plan)();
  report.seconds = report.stall_seconds = stopwatch.seconds();
  return report;
}

PendingSave save_behind(const SaveTask& task) {
  const Stopwatch stopwatch;
  Communicator& group = task.options.group.communicator();
  Job job = start_saving(task);
  SaveMemory& memory = SaveMemory::of(task.options.group);
  auto [plan, complete] = memory.snapshot.take(task, job.engine(), memory.union_cache);
  apply_policies(task, plan, job);
  if (!memory.background) memory.background = group.duplicate_for_thread();
  return PendingSave(BackgroundSave::start(task, std::move(plan), std::move(complete),
                                           *memory.background, stopwatch));
}

SaveReport save(const Dict& state, const std::string& path, const SaveOptions& options) {
  return save_now(task_for([&] { return state; }, path, options));
}

SaveReport save(Stateful& source, const std::string& path, const SaveOptions& options) {
  return save_now(task_for([&] { return source.state_dict(); }, path, options));
}

PendingSave async_save(const Dict& state, const std::string& path, const SaveOptions& options) {
  return save_behind(task_for([&] { return state; }, path, options));
}

PendingSave async_save(Stateful& source, const std::string& path, const SaveOptions& options) {
  return save_behind(task_for([&] { return source.state_dict(); }, path, options));
}

bool PendingSave::done() const { return save_->done(); }
SaveReport PendingSave::wait() const { return save_->wait(); }

}  // namespace shardwright
