#include "runtime/checkpointer/run.h"

#include <algorithm>

#include "formats/registry/registry.h"
#include "formats/store/paths.h"
#include "formats/store/urls.h"
#include "runtime/checkpointer/preempted.h"
#include "runtime/checkpointer/resume.h"
#include "runtime/group/waiting/deferred_signals.h"
#include "shard/fail.h"

namespace shardwright {

Run::Run(Stores stores, const std::string& folder, CheckpointerOptions options)
    : stores_(stores),
      options_(std::move(options)),
      folder_(absolute_path(folder)),
      history_(
          std::make_shared<RunHistory>(RunHistory{folder_, {options_.keep, options_.keep_every}})) {
  if (folder_.empty()) fail<UsageError>("the run folder's path is empty");
  if (is_url(folder_)) files_.abilities(folder_);  // It refuses a place that can only be read.
  if (options_.keep < 0 || options_.keep_every < 0)
    fail<UsageError>("keep and keep_every must not be negative");
  if (options_.keep == 0 && options_.keep_every > 0)
    fail<UsageError>("keep_every needs keep, without which every step stays");
  if (!options_.local.empty()) {
    local_ = std::make_shared<LocalTier>(stores_, folder_, options_);
  } else if (options_.copies || options_.durable_every || options_.keep_local) {
    fail<UsageError>(
        "copies, durable_every and keep_local need local, a directory on each host's own disk");
  }
}

std::vector<std::string> Run::agree(std::string_view arguments,
                                    const std::function<std::vector<std::string>()>& then) const {
  const auto refuse = [](const std::string& own, int rank, const std::string& other) {
    fail<UsageError>("all ranks share one run, but rank 0 names {} and rank {} names {}", own, rank,
                     other);
  };
  const auto describe = [&] {
    return printable(folder_) + (local_ ? local_->describe() : "") + std::string(arguments);
  };
  return group().agree("listing the steps", describe, refuse, then);
}

std::vector<std::string> Run::list(std::string_view arguments) const {
  return with_retries([&] { return agree(arguments, [&] { return list_run(files_, folder_); }); });
}

// A step may be drained and pruned between the two looks, but a newer one is then on the hosts.
Run::Sighting Run::look(std::string_view arguments) const {
  Sighting seen{list(arguments)};
  if (local_ || has_lineage(seen.names))
    seen.lineage = with_retries([&] { return read_lineage_together(group(), files_, folder_); });
  seen.steps = steps_among(seen.lineage.without_left_behind(seen.names));
  if (local_) seen.local = local_->survey(seen.lineage);
  with_retries([&] { mark_replaced_saves(group(), files_, folder_, seen.local); });
  return seen;
}

std::vector<std::int64_t> Run::Sighting::numbers() const {
  std::set<std::int64_t> all;
  for (const SavedStep& step : steps) all.insert(step.number);
  for (const LocalStep& step : local.steps) {
    if (step.state == LocalStep::State::whole) all.insert(step.number);
  }
  return {all.begin(), all.end()};
}

void Run::wait() const {
  BackgroundSave::finish_pending(options_.group, folder_);
  BackgroundSave::finish_saves_to(options_.group, folder_);
}

// Another Checkpointer of this process may still be draining to the folder.
void Run::start_local_tier() {
  if (local_->has_met_hosts()) return;
  wait();
  agree("", [] { return std::vector<std::string>(); });
  local_->meet_hosts();
}

void Run::drain() {
  if (local_) {
    start_local_tier();
    // An earlier drain's error is not raised, since that step now gets another try.
    BackgroundSave::finish_pending(options_.group, folder_);
    local_->drain();
  }
  wait();
  if (local_) local_->require_none_stranded();
}

Resumption Run::resume(const Target& target, const ResumeOptions& options) {
  wait();
  return Resume(*this, target, options).run();
}

void Run::go_on_from(const Sighting& seen, const RunBase& base) {
  if (local_) return local_->resume_from(base);
  history_->remember(steps_among(seen.names));
  if (!base.step) return;
  history_->base = *base.step;
  history_->has_saved_base = false;
  history_->base_version = base.version;
}

SaveTask Run::task_for(std::int64_t step, const Dict& state) {
  SaveTask task{.stores = stores_,
                .state =
                    [&state, step] {
                      if (step < 0) fail<UsageError>("a step cannot be negative, as {} is", step);
                      return state;
                    },
                .path = path_inside(folder_, step_name(step), folder_),
                .options = SaveOptions{.group = options_.group,
                                       .format = std::string(default_format().name),
                                       .memory = options_.memory,
                                       .threads = options_.threads}};
  if (!local_) {
    wait();
    task.make_writer = [step, history = history_](const WriteRequest& request) {
      return make_step_writer(request, step, history);
    };
    return task;
  }
  start_local_tier();
  // Saves and drains overlap, and between them could put off a signal for ever.
  if (DeferredSignals::has_arrived()) wait();
  task.write = [local = local_, step, is_preempted = is_being_preempted()](
                   Job& job, WriteRequest& request, SaveReport report) {
    return local->save(job, request, std::move(report), step, is_preempted);
  };
  return task;
}

SaveReport Run::save(std::int64_t step, const Dict& state) {
  return save_now(task_for(step, state));
}

PendingSave Run::async_save(std::int64_t step, const Dict& state) {
  return save_behind(task_for(step, state));
}

}  // namespace shardwright
