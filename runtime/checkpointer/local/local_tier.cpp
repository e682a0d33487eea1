#include "runtime/checkpointer/local/local_tier.h"

#include <algorithm>
#include <filesystem>
#include <ranges>

#include "formats/common/publish/publication.h"
#include "formats/native/native.h"
#include "formats/native/tables.h"
#include "formats/registry/open/open.h"
#include "formats/store/paths.h"
#include "formats/store/urls.h"
#include "runtime/checkpointer/local/branching.h"
#include "runtime/checkpointer/local/host_files.h"
#include "runtime/checkpointer/local/local_read.h"
#include "runtime/checkpointer/local/local_write.h"
#include "runtime/group/waiting/deferred_signals.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

using State = LocalStep::State;

constexpr int kUsualCopies = 2;
constexpr int kUsualKeepLocal = 2;

// A conversion that keeps every shard as it is. So each file is written by a rank that has it on
// its own disk, and each byte is verified on its way.
std::vector<std::string> copy_to_run_folder(Communicator& group, const Stores& stores,
                                            const Hosts& hosts, JobOptions options,
                                            const std::shared_ptr<RunHistory>& history,
                                            const Drain& drain) {
  const std::string index = path_inside(drain.path, native::kIndexName, drain.path);
  const MakeWriter make_writer = [&](const WriteRequest& request) {
    return make_step_writer(request, drain.number, history);
  };
  options.threads = BackgroundSave::threads_for(group, options.threads);
  SaveReport report;
  std::vector<std::string> warnings = read_local_step(
      group, stores, hosts, drain.path, [&](const Stores& sound, const std::string& tables) {
        Job job(group, sound, options);
        job.compares_copies = false;
        WriteRequest request;
        group.together("starting to drain",
                       [&] { request = request_for_native_copy(tables, index); });
        request.path = path_inside(history->folder, step_name(drain.number), history->folder);
        report = WriteJob(job, request, {.format = std::string(native::kFormatName)},
                          Holders::any_rank, make_writer, {})
                     .run();
      });
  std::ranges::move(report.warnings, std::back_inserter(warnings));
  return warnings;
}

}  // namespace

LocalTier::LocalTier(Stores stores, std::string folder, const CheckpointerOptions& options)
    : stores_(std::move(stores)),
      folder_(std::move(folder)),
      group_(options.group),
      local_(absolute_path(options.local)),
      copies_(options.copies.value_or(kUsualCopies)),
      durable_every_(options.durable_every),
      keep_local_(options.keep_local.value_or(kUsualKeepLocal)),
      job_options_{options.memory, options.threads, true, ReadMode::direct, {folder_}},
      history_(std::make_shared<RunHistory>(
          RunHistory{folder_, {options.keep, options.keep_every}, /*is_of_drains=*/true})) {
  if (is_url(local_))
    fail<UsageError>("local is a directory on each host's own disk, not {}", printable(local_));
  local_ = without_last_slash(std::filesystem::path(local_ + "/.").lexically_normal());
  if (local_.empty()) local_ = "/";
  if (copies_ < 1 || keep_local_ < 1) fail<UsageError>("copies and keep_local must be at least 1");
  if (durable_every_.value_or(0) < 0) fail<UsageError>("durable_every must not be negative");
}

std::string LocalTier::describe() const {
  return fmt::format(" with local={}, copies={}, keep_local={}{}", printable(local_), copies_,
                     keep_local_,
                     durable_every_ ? fmt::format(", durable_every={}", *durable_every_) : "");
}

std::string LocalTier::directory(const Lineage& lineage) const {
  return path_inside(local_, lineage.name, folder_);
}

std::string LocalTier::path_of(const std::string& name) const {
  return path_inside(directory(lineage_), name, folder_);
}

LocalSurvey LocalTier::survey(const Lineage& lineage) const {
  if (lineage.name.empty()) return {};
  return survey_hosts(group_.communicator(), stores_.files(), directory(lineage), lineage);
}

std::string LocalTier::describe_namesakes() const {
  Communicator& group = group_.communicator();
  const bool leads = leads_host(group);
  const auto look = [&]() -> std::string {
    Store& files = stores_.files();
    try {
      if (!leads || files.kind(local_) != PathKind::directory) return {};
      for (const std::string& name : files.list(local_)) {
        const std::string path = path_inside(local_, name, local_);
        if (is_local_name_for(name, folder_) && !files.list(path).empty()) return path;
      }
    } catch (const IoError&) {
      // Another user's run is closed to this one, and none of its business.
    }
    return {};
  };
  const std::string found = group.reduce("looking at the hosts' disks", look,
                                         [](std::string& first, std::string&& later) {
                                           if (first.empty()) first = std::move(later);
                                         });
  if (found.empty()) return {};
  return fmt::format(
      "{} has no steps, so the run starts afresh. The hosts' disks have steps of another run by "
      "that name, in {}, which are neither used nor removed",
      printable(folder_), printable(found));
}

void LocalTier::meet_hosts() {
  if (hosts_) return;
  Hosts hosts = Hosts::of(group_.communicator());
  if (hosts.count() < copies_) {
    fail<UsageError>(
        "{} copies of each shard need as many hosts, but the ranks are on {}. With copies={}, a "
        "step is lost with {}",
        copies_, hosts.count(), hosts.count(),
        hosts.count() == 1 ? "this host" : fmt::format("any {} of them", hosts.count()));
  }
  const auto copy = [stores = stores_, hosts, options = job_options_, history = history_](
                        Communicator& group, const Drain& drain) {
    return copy_to_run_folder(group, stores, hosts, options, history, drain);
  };
  drains_ = std::make_shared<Drains>(group_, folder_, history_->retention, copy);
  hosts_ = std::move(hosts);
}

LoadReport LocalTier::load(const std::string& path, const Target& target,
                           const LoadOptions& options, const BeforeWriting& before_writing) const {
  LoadOptions nearest = options;
  nearest.read = ReadMode::direct;
  LoadReport report;
  const auto read = [&](const Stores& sound, const std::string& tables) {
    const auto open = [&](Job& job) {
      job.compares_copies = false;
      Catalog catalog;
      job.group().together("opening the checkpoint",
                           [&] { catalog = open_shared_index(tables, path); });
      return catalog;
    };
    report = load_catalog(sound, open, target, path, nearest, before_writing);
  };
  const std::vector<std::string> warnings =
      read_local_step(group_.communicator(), stores_, hosts_.value(), path, read);
  report.warnings.insert(report.warnings.begin(), warnings.begin(), warnings.end());
  report.origins = {report.total.bytes_needed - report.total.bytes_received,
                    report.total.bytes_received};
  return report;
}

void LocalTier::resume_from(std::optional<std::int64_t> base, std::uint64_t base_version) {
  branch_.clear();
  base_ = base.value_or(std::numeric_limits<std::int64_t>::max());
  history_->base_version = base_version;
}

std::optional<Drain::Need> LocalTier::need_of(std::int64_t step) const {
  if (history_->retention.is_milestone(step)) return Drain::Need::due;
  if (!durable_every_) return Drain::Need::if_idle;
  if (*durable_every_ > 0 && step % *durable_every_ == 0) return Drain::Need::due;
  return std::nullopt;
}

// Only a branch's first save touches the run folder. It is recorded there once its step is safe, so
// that no step becomes stale before there is a newer one. For the same reason, pruning comes last.
SaveReport LocalTier::save(Job& job, WriteRequest& request, SaveReport report, std::int64_t step,
                           bool is_preempted) {
  Communicator& group = job.group();
  Store& files = stores_.files();
  const DeferredSignals deferred;
  const PatienceScope while_tidying_up = group.lend_patience();
  const auto refuse = [](const std::string& own, int rank, const std::string& other) {
    fail<UsageError>("all ranks save one step, but rank 0 names {} and rank {} names {}", own, rank,
                     other);
  };
  group.agree(
      "starting to write", [&] { return printable(request.path) + describe(); }, refuse);
  is_preempted = group.any("starting to write", is_preempted);

  if (branch_.empty() || !is_recorded_ || step < base_) begin_branch(group, files, step);
  remove_leftovers(group, files);
  const std::string path = path_of(LocalName{step, branch_, saves_++}.text());
  std::optional<std::vector<SavedStep>> durable;
  {
    LocalWrite write(job, request, hosts_.value(), copies_, path);
    write.run(report);
    if (!is_recorded_) durable = record_branch(group, files, step, report.warnings);
  }
  base_ = step;

  const LocalSurvey survey = survey_hosts(group, files, directory(lineage_), lineage_);
  const std::optional<Drain::Need> need = is_preempted ? Drain::Need::urgent : need_of(step);
  const auto [has_drains, warnings] = group.on_root("queueing the drains", [&] {
    if (durable) queue_missed_drains(survey, *durable);
    if (need) drains_->add({path, step, *need});
    BackgroundSave::warn_at_exit(
        folder_, need ? ""
                      : fmt::format("step {} of {} is only on the hosts' own disks; the "
                                    "Checkpointer's drain() takes a last step to the run folder",
                                    step, printable(folder_)));
    return std::pair(!drains_->pending().empty(), drains_->take_warnings());
  });
  std::ranges::copy(warnings, std::back_inserter(report.warnings));
  if (has_drains) drains_->start(group);
  try {
    prune(group, files, survey);
  } catch (const Error& error) {
    report.warnings.push_back(fmt::format("older steps stay: {}", error.what()));
  }
  return report;
}

void LocalTier::begin_branch(Communicator& group, Store& files, std::int64_t step) {
  drains_->join();  // One of them may be of a step that this branch is about to leave behind.
  if (group.rank() == 0) drains_->drop_after(std::min(base_, step));
  is_recorded_ = false;
  lineage_ = name_run(group, files, folder_);
  branch_ = group.on_root("starting to write", [] { return id_text(random_id()); });
  saves_ = 0;
}

std::vector<SavedStep> LocalTier::record_branch(Communicator& group, Store& files,
                                                std::int64_t step,
                                                std::vector<std::string>& warnings) {
  const LocalSurvey before = survey_hosts(group, files, directory(lineage_), lineage_);
  RecordedBranch recorded =
      add_branch(group, files, lineage_, {branch_, step, std::min(base_, step - 1), local_}, base_);
  lineage_ = std::move(recorded.lineage);
  is_recorded_ = true;
  std::ranges::move(recorded.warnings, std::back_inserter(warnings));
  for (const LocalStep& other : before.steps) {
    if (other.state == State::whole && other.number > std::min(base_, step))
      warnings.push_back(fmt::format("step {} supersedes the local step {}, which is removed", step,
                                     other.number));
  }
  return std::move(recorded.durable_steps);
}

// The job before this one may have been killed with some still in its queue.
void LocalTier::queue_missed_drains(const LocalSurvey& survey,
                                    const std::vector<SavedStep>& durable) {
  const Retention& retention = history_->retention;
  for (const LocalStep& step : std::views::reverse(survey.steps)) {
    if (step.state != State::whole || need_of(step.number) != Drain::Need::due ||
        std::ranges::count(durable, step.number, &SavedStep::number) > 0)
      continue;
    const auto newer = std::ranges::count_if(
        durable, [&](const SavedStep& other) { return other.number > step.number; });
    if (retention.keep == 0 || newer < retention.keep || retention.is_milestone(step.number))
      drains_->add({path_of(step.name), step.number});
  }
}

// This makes room for the new step, but never at the cost of one that could be resumed.
void LocalTier::remove_leftovers(Communicator& group, Store& files) {
  const LocalSurvey survey = survey_hosts(group, files, directory(lineage_), lineage_);
  // A host that could not look may have the only commit mark of a step.
  if (!survey.faults.empty()) throw IoError(survey.faults.front());
  remove_steps(group, files, [&] {
    std::vector<std::string> names;
    for (const LocalStep& step : survey.steps) {
      // Later on, a branch that is not in the record may be that of a newer job.
      const bool is_dead = step.state == State::unfinished || step.state == State::stale ||
                           (step.state == State::unrecorded && !is_recorded_);
      if (is_dead && !step.is_locked) names.push_back(step.name);
    }
    return names;
  });
}

void LocalTier::prune(Communicator& group, Store& files, const LocalSurvey& survey) {
  if (!survey.faults.empty()) throw IoError(survey.faults.front());
  remove_steps(group, files, [&] {
    const std::set<std::string> pending = drains_->pending();
    std::set<std::int64_t> kept;
    std::vector<std::string> names;
    for (const LocalStep& step : survey.steps) {
      if (step.is_locked || step.state == State::unrecorded) continue;
      const bool is_wanted = std::ssize(kept) < keep_local_ && !kept.contains(step.number) &&
                             (step.state == State::whole || step.state == State::partial);
      if (is_wanted && step.state == State::whole) kept.insert(step.number);
      if (!is_wanted && !pending.contains(path_of(step.name))) names.push_back(step.name);
    }
    return names;
  });
}

// Rank 0 chooses, from what all hosts have, and each host removes its part.
void LocalTier::remove_steps(Communicator& group, Store& files,
                             const std::function<std::vector<std::string>()>& choose) {
  constexpr std::string_view kPhase = "pruning the hosts' disks";
  const std::vector<std::string> names = group.on_root(kPhase, choose);
  if (names.empty()) return;
  group.together(kPhase, [&] {
    if (!leads_host(group)) return;
    for (const std::string& name : names) remove_local_step(files, path_of(name));
  });
}

void LocalTier::drain_newest() {
  Communicator& group = group_.communicator();
  Store& files = stores_.files();
  const Lineage lineage = read_lineage_together(group, files, folder_);
  const std::vector<LocalStep> steps = survey(lineage).steps;
  const auto newest = std::ranges::find(steps, State::whole, &LocalStep::state);
  group.on_root("queueing the drains", [&] {
    const bool has_saved = !branch_.empty() && is_recorded_;
    if (has_saved && (newest == steps.end() || newest->number < base_)) {
      fail<IoError>(
          "step {} cannot be drained: it is no longer whole in {}, or another job has "
          "taken the run over",
          base_, printable(directory(lineage)));
    }
    if (newest == steps.end()) return;
    // A step of this job's own replaces one of the same number.
    const std::vector<SavedStep> durable = steps_among(list_run(files, folder_));
    if (!has_saved && !durable.empty() && durable.back().number >= newest->number) return;
    drains_->add({path_inside(directory(lineage), newest->name, folder_), newest->number,
                  Drain::Need::urgent});
    BackgroundSave::warn_at_exit(folder_, "");
  });
  drains_->start(group);
}

}  // namespace shardwright
