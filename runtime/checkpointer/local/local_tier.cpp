#include "runtime/checkpointer/local/local_tier.h"

#include <algorithm>
#include <filesystem>
#include <system_error>
#include <utility>

#include "formats/common/publish/publication.h"
#include "formats/registry/open/open.h"
#include "formats/store/paths.h"
#include "formats/store/urls.h"
#include "runtime/checkpointer/local/branching.h"
#include "runtime/checkpointer/local/host_files.h"
#include "runtime/checkpointer/local/local_read.h"
#include "runtime/checkpointer/local/local_write.h"
#include "runtime/checkpointer/local/pruning.h"
#include "runtime/group/waiting/deferred_signals.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

using State = LocalStep::State;

constexpr int kUsualCopies = 2;
constexpr int kUsualKeepLocal = 2;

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

LocalSurvey LocalTier::survey_over(Communicator& group) const {
  if (lineage_.name.empty()) return {};
  return survey_hosts(group, stores_.files(), directory(lineage_), lineage_);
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
      "{} has no record of local steps, so those in {} are taken for another run's, and are "
      "neither used nor removed",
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
  drains_ =
      std::make_shared<Drains>(group_, folder_, history_->retention,
                               StepCopier{stores_, hosts, job_options_, history_, is_superseded_});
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

void LocalTier::resume_from(const RunBase& base) {
  is_recorded_ = false;
  base_ = base.step.value_or(kNoBase);
  base_path_ = base.local_path;
  is_base_durable_ = base.is_durable;
  history_->base_version = base.version;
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
  const DeferredSignals deferred;
  const PatienceScope while_tidying_up = group.lend_patience();
  const auto refuse = [](const std::string& own, int rank, const std::string& other) {
    fail<UsageError>("all ranks save one step, but rank 0 names {} and rank {} names {}", own, rank,
                     other);
  };
  group.agree(
      "starting to write", [&] { return printable(request.path) + describe(); }, refuse);
  is_preempted = group.any("starting to write", is_preempted);

  LocalSurvey before = is_recorded_ ? survey_over(group) : LocalSurvey();
  const bool is_followed = is_recorded_ && !can_continue_branch(group, before, step < base_);
  const bool begins_branch = !is_recorded_ || is_followed || step < base_;
  // A drain may be of a step that the new branch is about to leave behind, or to prune.
  if (begins_branch) BackgroundSave::join_sequels(folder_);
  // What the other Checkpointer has saved meanwhile is not skipped, and stays.
  if (is_followed && step != base_) resume_from({});
  // The tiers must not come to hold different states under one number.
  const bool replaces_durable = step == base_ && is_base_durable_;
  if (begins_branch) before = begin_branch(group, step, report.warnings);
  remove_local_leftovers(group, stores_.files(), before);
  try {
    base_path_ = write_step(job, request, report, step);
  } catch (const IoError& error) {
    // Steps that wait for their drains may be what fills the disk.
    const std::string full = std::generic_category().message(ENOSPC);
    if (std::string_view(error.what()).find(full) == full.npos || !drain_and_prune(group)) throw;
    base_path_ = write_step(job, request, report, step);
  }
  base_ = step;

  std::optional<Drain::Need> need = need_of(step);
  if (std::exchange(owes_drain_, false) || replaces_durable) need = Drain::Need::due;
  if (is_preempted) need = Drain::Need::urgent;
  is_base_durable_ = need.has_value();
  const auto [has_drains, warnings] = group.on_root("queueing the drains", [&] {
    if (need) drains_->add({base_path_, step, *need});
    BackgroundSave::warn_at_exit(
        folder_, need ? ""
                      : fmt::format("step {} of {} is only on the hosts' own disks; the "
                                    "Checkpointer's drain() takes a last step to the run folder",
                                    step, printable(folder_)));
    std::vector<std::string> said = drains_->take_warnings();
    if (begins_branch) {
      for (const auto& [path, warning] : stranded_) said.push_back(warning);
    }
    return std::pair(!drains_->pending().empty(), said);
  });
  std::ranges::copy(warnings, std::back_inserter(report.warnings));
  if (has_drains) drains_->start(group);
  try {
    prune(group, survey_over(group));
  } catch (const Error& error) {
    report.warnings.push_back(fmt::format("older steps stay: {}", error.what()));
  }
  return report;
}

// Once the record has a later branch, this one's further steps would be stale. If this process
// added that, the user means to go on, in a new branch. Another job has taken the run over. The
// record is read only on a sign that it has changed.
bool LocalTier::can_continue_branch(Communicator& group, const LocalSurvey& survey,
                                    bool goes_back) {
  return group.on_root("starting to write", [&] {
    const bool may_be_own = lineages_written() != lineages_written_;
    bool has_news = may_be_own || goes_back;
    for (const LocalStep& step : survey.steps)
      has_news |= step.state == State::unrecorded && !known_branches_.contains(step.branch);
    if (has_news && !*is_superseded_) {
      const std::int64_t written = lineages_written();
      const Lineage now = read_lineage(stores_.files(), folder_);
      const bool is_followed = !now.branches.empty() && now.branches.back().id != branch_;
      if (is_followed && may_be_own) return false;
      *is_superseded_ = is_followed;
      lineages_written_ = written;
      for (const LocalStep& step : survey.steps) {
        if (step.state == State::unrecorded) known_branches_.insert(step.branch);
      }
    }
    if (*is_superseded_) {
      fail<UsageError>(
          "{}: another job has taken this run over, or begun a new one there, so no restart would "
          "use this step. End one of the two, or give each a folder of its own",
          printable(folder_));
    }
    return true;
  });
}

LocalSurvey LocalTier::begin_branch(Communicator& group, std::int64_t step,
                                    std::vector<std::string>& warnings) {
  const std::int64_t inherited = std::min(base_, step - 1);
  is_recorded_ = false;
  ChangedRecord prepared = prepare_record(group, stores_.files(), folder_);
  lineage_ = std::move(prepared.lineage);
  owes_drain_ |= prepared.calls_for_drain;
  std::ranges::move(prepared.warnings, std::back_inserter(warnings));
  LocalSurvey survey = survey_over(group);
  mark_replaced_saves(group, stores_.files(), folder_, survey);
  branch_ = group.on_root("starting to write", [&] {
    *is_superseded_ = false;
    for (const LocalStep& other : survey.steps) known_branches_.insert(other.branch);
    drains_->drop_after(inherited);
    queue_missed_drains(survey, inherited);
    return id_text(random_id());
  });
  saves_ = 0;
  return survey;
}

// Returns its directory.
std::string LocalTier::write_step(Job& job, WriteRequest& request, SaveReport& report,
                                  std::int64_t step) {
  const std::string path =
      path_inside(directory(lineage_), LocalName{step, branch_, saves_++}.text(), folder_);
  LocalWrite write(job, request, hosts_.value(), copies_, path);
  write.run(report);
  if (!is_recorded_) record_branch(job.group(), step, report.warnings);
  write.finish();
  return path;
}

void LocalTier::record_branch(Communicator& group, std::int64_t step,
                              std::vector<std::string>& warnings) {
  const LocalSurvey before = survey_over(group);
  ChangedRecord recorded = add_branch(group, stores_.files(), lineage_,
                                      {branch_, step, std::min(base_, step - 1), local_}, base_);
  lineage_ = std::move(recorded.lineage);
  owes_drain_ |= recorded.calls_for_drain;
  lineages_written_ = lineages_written();
  is_recorded_ = true;
  std::ranges::move(recorded.warnings, std::back_inserter(warnings));
  for (const LocalStep& other : before.steps) {
    if (other.state != State::whole || other.number <= std::min(base_, step)) continue;
    warnings.push_back(
        fmt::format("step {} supersedes the local step {}, which is removed", step, other.number));
  }
}

// On rank 0. An earlier job may have ended with some still in its queue.
void LocalTier::queue_missed_drains(const LocalSurvey& survey, std::int64_t newest) {
  const Retention& retention = history_->retention;
  const std::vector<SavedStep> durable = steps_among(list_run(stores_.files(), folder_));
  std::map<std::int64_t, const LocalStep*> latest_saves;
  for (const LocalStep& step : survey.steps) {
    if (step.was_committed() && step.number <= newest) latest_saves.emplace(step.number, &step);
  }
  stranded_.clear();
  for (const auto& [number, step] : latest_saves) {
    const std::string& path = step->path;
    std::int64_t newer = 0;
    bool is_due = need_of(number) == Drain::Need::due;
    for (const SavedStep& other : durable) {
      newer += other.number > number && other.number <= newest ? 1 : 0;
      if (other.number == number)
        is_due = !is_drained_from(stores_.files(), path_inside(folder_, other.name, folder_), path);
    }
    const bool would_stay =
        retention.keep == 0 || newer < retention.keep || retention.is_milestone(number);
    if (!is_due || !would_stay) continue;
    if (step->state == State::whole) {
      drains_->add({path, number});
    } else {
      stranded_[path] = fmt::format(
          "step {} is due in {}, but only {} of its {} files are on this job's hosts. They stay "
          "for a job that has the rest; to give the step up, remove {} on each host",
          number, printable(folder_), step->files_found, step->files, printable(path));
    }
  }
}

void LocalTier::prune(Communicator& group, const LocalSurvey& survey) {
  prune_local_steps(group, stores_.files(), survey, base_, keep_local_, [&] {
    std::set<std::string> pinned = drains_->pending();
    for (const auto& [path, warning] : stranded_) pinned.insert(path);
    return pinned;
  });
}

// Returns whether that has made room.
bool LocalTier::drain_and_prune(Communicator& group) {
  drains_->start(group);
  drains_->join();
  const LocalSurvey survey = survey_over(group);
  prune(group, survey);
  return survey_over(group).steps.size() < survey.steps.size();
}

// On rank 0, for a Checkpointer that has neither saved nor resumed. Null if there is nothing to do.
const LocalStep* LocalTier::choose_to_drain(const LocalSurvey& survey) const {
  if (survey.misses_last_job(lineage_)) {
    fail<IoError>(
        "{}: its newest steps cannot be drained from here: they are under {} on other hosts",
        printable(folder_), printable(lineage_.last_local()));
  }
  const auto newest = std::ranges::find_if(survey.steps, &LocalStep::was_committed);
  if (newest == survey.steps.end()) return nullptr;
  const std::vector<SavedStep> durable = steps_among(list_run(stores_.files(), folder_));
  return durable.empty() || durable.back().number <= newest->number ? &*newest : nullptr;
}

void LocalTier::drain() {
  Communicator& group = group_.communicator();
  // A job that has saved goes by its own record. The drain finds out whether that still holds.
  if (!is_recorded_) lineage_ = read_lineage_together(group, stores_.files(), folder_);
  if (!lineage_.left_behind.empty())
    lineage_ = prepare_record(group, stores_.files(), folder_).lineage;
  LocalSurvey survey = survey_over(group);
  if (!is_recorded_) mark_replaced_saves(group, stores_.files(), folder_, survey);
  group.on_root("queueing the drains", [&] {
    BackgroundSave::warn_at_exit(folder_, "");
    if (!is_recorded_) queue_missed_drains(survey, base_);
    if (!base_path_.empty()) return drains_->add({base_path_, base_, Drain::Need::urgent});
    if (base_ == kNoBase) {
      if (const LocalStep* step = choose_to_drain(survey))
        drains_->add({step->path, step->number, Drain::Need::urgent});
    } else if (is_base_durable_ &&
               std::ranges::count(steps_among(list_run(stores_.files(), folder_)), base_,
                                  &SavedStep::number) == 0) {
      fail<IoError>("{}: no longer has step {}, which was resumed from it; save the step again",
                    printable(folder_), base_);
    }
  });
  is_base_durable_ = is_base_durable_ || !base_path_.empty();
  drains_->start(group);
}

// A step may since have been given up, or the drains may have taken it beyond `keep`.
void LocalTier::require_none_stranded() {
  Communicator& group = group_.communicator();
  if (group.on_root("draining", [&] { return stranded_.empty(); })) return;
  LocalSurvey survey = survey_over(group);
  group.on_root("draining", [&] {
    std::erase_if(survey.steps,
                  [&](const LocalStep& step) { return !stranded_.contains(step.path); });
    queue_missed_drains(survey, base_);
    if (!stranded_.empty()) throw IoError(stranded_.begin()->second);
  });
}

}  // namespace shardwright
