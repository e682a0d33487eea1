// The ranks list the steps of both tiers, and try to load the newest. Of two with one number, the
// local one comes first. If the load fails, the cause decides:
//
// - The step has gone or changed, as when the job before this one is still ending: look again.
// - The storage gave an error that may pass: pause, and try again a few times.
// - The step is proven to be damaged, or its hosts are gone: note that, and try the one before it.
// - Anything else: fail. Going back would silently throw away training that may be sound.
//
// A load that failed may have written part of the target, so an older step must cover all of that.
#include "runtime/checkpointer/resume.h"

#include <algorithm>

#include "formats/common/recognize/recognize.h"
#include "formats/native/tables.h"
#include "formats/registry/registry.h"
#include "formats/store/paths.h"
#include "runtime/checkpointer/folder/damage.h"
#include "runtime/checkpointer/folder/first_start.h"
#include "runtime/checkpointer/folder/other_tools.h"
#include "runtime/checkpointer/list_steps.h"
#include "runtime/checkpointer/local/local_read.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

using Names = std::vector<std::string>;

std::string reason_of(const Error& error) {
  std::string reason = error.what();
  if (reason.ends_with(kPartlyOverwritten))
    reason.resize(reason.size() - kPartlyOverwritten.size());
  return reason;
}

}  // namespace

void Resume::Overwriting::require_covered_by(const LoadReport& report,
                                             const std::string& path) const {
  if (!spared_) return;
  const std::set<std::string_view> spared(spared_->begin(), spared_->end());
  for (const std::string& name : report.missing) {
    if (spared.contains(name)) continue;
    fail<MismatchError>(
        "{}: lacks {}, which a damaged newer step may have overwritten; start again, and name "
        "this step",
        printable(path), quote(name));
  }
}

void Resume::Overwriting::note(const LoadReport& report) {
  if (!spared_) spared_ = report.missing;
  std::erase_if(*spared_, [&](const std::string& name) {
    return std::ranges::find(report.missing, name) == report.missing.end();
  });
}

Resume::Resume(Run& run, const Target& target, const ResumeOptions& options)
    : run_(run),
      target_(target),
      options_(options),
      arguments_((options.step ? fmt::format(" at step {}", *options.step) : "") +
                 (options.init_from.empty() ? "" : " from " + printable(options.init_from))) {
  target_.warns_of_unused = true;
}

// Each try looks again, since a job that is still ending may have replaced what was there.
Resumption Resume::run() {
  for (bool is_first_try = true;; is_first_try = false) {
    seen_ = run_.look(arguments_);
    if (run_.local_) run_.local_->meet_hosts();
    const auto durable = std::find_if(seen_.steps.rbegin(), seen_.steps.rend(), [&](auto& step) {
      return is_candidate(step.name, step.number);
    });
    const auto local = std::ranges::find_if(seen_.local.steps, [&](const LocalStep& step) {
      return step.was_committed() && is_candidate(step.path, step.number);
    });
    const bool has_durable = durable != seen_.steps.rend();
    const bool is_local =
        local != seen_.local.steps.end() && (!has_durable || local->number >= durable->number);
    require_nothing_unseen(is_local ? local->number : has_durable ? durable->number : -1);
    if (is_local) {
      if (try_local(*local)) break;
    } else if (!has_durable) {
      return without_own_step(is_first_try);
    } else if (try_durable(*durable)) {
      break;
    }
  }
  explain();
  return std::move(resumption_);
}

// One host's broken disk is no obstacle while the others have the newest step whole.
void Resume::require_nothing_unseen(std::int64_t candidate) const {
  const LocalSurvey& local = seen_.local;
  if (local.faults.empty() || options_.step) return;
  const bool may_hide_newer =
      local.newest_unreadable > candidate || local.misses_last_job(seen_.lineage) ||
      std::ranges::any_of(resumption_.passed_over, [&](auto& one) { return one.step > candidate; });
  if (!may_hide_newer) return;
  fail<IoError>(
      "a newer step may lie where a host cannot look, so no older one is taken in its place. Put "
      "this right, leave that host out, or name the step to resume from: {}{}",
      local.faults.front(), overwriting_.has_begun() ? kPartlyOverwritten : "");
}

bool Resume::is_candidate(const std::string& name, std::int64_t number) const {
  return !passed_.contains(name) && options_.step.value_or(number) == number;
}

BeforeWriting Resume::guard_for(const std::string& path) {
  return [this, path](const LoadReport& matched) {
    overwriting_.require_covered_by(matched, path);
    overwriting_.note(matched);
  };
}

void Resume::pass_over(const std::string& name, std::int64_t number, std::string reason) {
  retries_ = {};
  passed_.insert(name);
  resumption_.passed_over.push_back({number, std::move(reason)});
}

bool Resume::try_local(const LocalStep& step) {
  const std::string& path = step.path;
  if (step.state != LocalStep::State::whole) {
    pass_over(path, step.number,
              fmt::format("{}: only {} of its {} files are on this job's hosts; every host that "
                          "held the rest is lost or away",
                          printable(path), step.files_found, step.files));
    return false;
  }
  try {
    resumption_.report =
        run_.local_->load(path, target_, loading(options_.policy), guard_for(path));
  } catch (const LostStep& loss) {
    pass_over(path, step.number, loss.what());
    return false;
  } catch (const IoError& error) {
    if (retries_.pause()) return false;
    // The run folder may have the very same step.
    if (std::ranges::count(seen_.steps, step.number, &SavedStep::number) == 0)
      fail_unreadable(error, step.number);
    pass_over(path, step.number, reason_of(error));
    return false;
  }
  resumption_.step = step.number;
  resumption_.path = path;
  is_local_ = true;
  // Saving the step again may replace its durable copy, but no other save of that number.
  const std::uint64_t version = group_.on_root("listing the steps", [&] {
    const Stores listing_once = run_.stores_.with_new_cache();
    std::uint64_t found = 0;
    for (const SavedStep& twin : seen_.steps) {
      const std::string durable = path_inside(folder_, twin.name, folder_);
      try {
        if (twin.number == step.number && is_drained_from(listing_once.files(), durable, path))
          found = step_version(listing_once.files(), durable);
      } catch (const IoError&) {
        found = 0;  // It is then set aside, and not removed.
      }
    }
    return found;
  });
  run_.go_on_from(seen_, {step.number, version, path,
                          std::ranges::count(seen_.steps, step.number, &SavedStep::number) > 0});
  return true;
}

bool Resume::try_durable(const SavedStep& step) {
  const std::string path = path_inside(folder_, step.name, folder_);
  const std::uint64_t version = version_of(path);
  LoadReport& report = resumption_.report;
  try {
    report = load_target(run_.stores_, target_, source_of(path), loading(options_.policy),
                         guard_for(path));
  } catch (const Error& error) {
    const bool is_io_error = dynamic_cast<const IoError*>(&error) != nullptr;
    if (!is_io_error && dynamic_cast<const FormatError*>(&error) == nullptr) throw;
    if (options_.step) {
      if (is_io_error && retries_.pause()) return false;
      throw;
    }
    // A step that the other job has removed or saved again is not damaged.
    if (std::ranges::count(run_.list(arguments_), step.name) == 0 || version_of(path) != version)
      return false;
    if (is_io_error && retries_.pause()) return false;
    if (!group_.on_root("examining a step",
                        [&] { return is_proven_damage(run_.files_, path, error); }))
      fail_unreadable(error, step.number);
    pass_over(step.name, step.number, reason_of(error));
    return false;
  }
  resumption_.step = step.number;
  resumption_.path = path;
  report.origins.run_folder = report.total.bytes_needed;
  run_.go_on_from(seen_, {step.number, version, "", true});
  return true;
}

// Within the catch block of `error`.
void Resume::fail_unreadable(const Error& error, std::int64_t step) const {
  Outcome failure = Outcome::of_current_exception();
  failure.text = fmt::format(
      "step {} cannot be read, and is not known to be damaged, so no older step is taken in its "
      "place. Put this right, or name the step to resume from: {}{}",
      step, reason_of(error), overwriting_.has_begun() ? kPartlyOverwritten : "");
  failure.raise();
}

// Empty unless the run's last job kept local steps, of which this job sees none.
std::string Resume::describe_absent_steps() const {
  if (!seen_.local.misses_last_job(seen_.lineage)) return {};
  const Branch& last = seen_.lineage.branches.back();
  return fmt::format("the run's last job saved its steps, from {} on, under {} on its hosts, {}",
                     last.first_step, printable(last.local),
                     run_.local_ ? "and this job's hosts have none of them"
                                 : "where only a Checkpointer with `local` looks");
}

void Resume::explain() {
  const std::int64_t number = resumption_.step.value();
  Names warnings = seen_.local.faults;
  // The job that is ending may have pruned a step because it had saved a newer one.
  std::erase_if(resumption_.passed_over, [&](const auto& one) { return one.step < number; });
  for (const auto& [step, reason] : resumption_.passed_over) {
    warnings.push_back(fmt::format("{} {} was passed over: {}",
                                   step == number ? "a copy of step" : "step", step, reason));
  }
  const bool has_fallen_back = !resumption_.passed_over.empty();
  std::erase_if(resumption_.passed_over, [&](const auto& one) { return one.step == number; });
  if (!options_.step) {
    if (const std::string absent = describe_absent_steps(); !absent.empty()) {
      warnings.push_back(fmt::format("resumed from {} step {}, which may not be the newest: {}",
                                     is_local_ ? "the local" : "the run folder's durable", number,
                                     absent));
    } else if (has_fallen_back && !is_local_ && run_.local_) {
      warnings.push_back(fmt::format("resumed from the run folder's durable step {}", number));
    }
    const auto stale =
        std::ranges::find(seen_.local.steps, LocalStep::State::stale, &LocalStep::state);
    if (stale != seen_.local.steps.end() && stale->number > number) {
      warnings.push_back(fmt::format(
          "a host has a stale step {}, which is not used: the run has since gone on from an "
          "earlier one",
          stale->number));
    }
    const auto unlisted =
        std::ranges::find(seen_.local.steps, LocalStep::State::unrecorded, &LocalStep::state);
    if (unlisted != seen_.local.steps.end()) {
      warnings.push_back(fmt::format(
          "{} is of a job that {} does not list, as when a run folder is restored from a backup; "
          "it is neither used nor removed",
          printable(unlisted->path), seen_.lineage.file_name()));
    }
    if (std::string later = describe_later_step_of_other_tool(
            seen_.names, number, resumption_.report.format != default_format().name);
        !later.empty())
      resumption_.report.warnings.push_back(std::move(later));
  }
  if (run_.local_ && seen_.lineage.is_of_copied_run()) {
    warnings.push_back(fmt::format("{} is a copy of the run {}, whose local steps are not used",
                                   printable(folder_), printable(seen_.lineage.folder)));
  }
  if (run_.local_ && seen_.lineage.revision == 0) {
    if (std::string namesakes = run_.local_->describe_namesakes(); !namesakes.empty())
      warnings.push_back(std::move(namesakes));
  }
  Names& all = resumption_.report.warnings;
  all.insert(all.begin(), warnings.begin(), warnings.end());
}

Resumption Resume::without_own_step(bool is_first_try) {
  if (!passed_.empty()) {
    std::string reasons;
    for (const auto& [step, reason] : resumption_.passed_over)
      reasons += fmt::format("\n  step {}: {}", step, reason);
    fail<FormatError>(
        "{}: {} can be loaded:{}", printable(folder_),
        options_.step ? fmt::format("no copy of step {}", *options_.step) : "none of its steps",
        reasons);
  }
  if (!is_first_try) {
    fail<IoError>("{}: its steps were removed while one was being read{}", printable(folder_),
                  kPartlyOverwritten);
  }
  const Lineage& lineage = seen_.lineage;
  if (const std::string absent = describe_absent_steps();
      !options_.step && (!absent.empty() || lineage.is_of_copied_run())) {
    fail<FormatError>(
        "{}: has no step to resume from: {}. To start afresh, remove {} from it, or use a new "
        "folder",
        printable(folder_),
        absent.empty() ? "it is a copy of " + printable(lineage.folder) + ", whose steps are local"
                       : absent,
        lineage.file_name());
  }
  Resumption other = resume_other_tools_step(run_.stores_, folder_, seen_.names, target_, options_,
                                             loading(options_.policy));
  if (!other.path.empty()) {
    other.report.origins.run_folder = other.report.total.bytes_needed;
    run_.go_on_from(seen_, {other.step});
    return other;
  }
  if (!options_.step) return start_afresh();
  Names names;
  for (const std::int64_t number : seen_.numbers()) names.insert(names.begin(), step_name(number));
  fail<UsageError>("{}: has no step {}; it has {}", printable(folder_), *options_.step,
                   names.empty() ? "none" : list_briefly(names));
}

Resumption Resume::start_afresh() {
  const auto check = [&] {
    require_first_start(run_.files_, folder_, seen_.names, expand_path(options_.init_from));
  };
  with_retries([&] { group_.on_root("looking for checkpoints", check); });
  run_.go_on_from(seen_, {});
  if (run_.local_ && seen_.lineage.revision == 0) {
    const std::string warning = run_.local_->describe_namesakes();
    if (!warning.empty() && group_.rank() == 0) BackgroundSave::warn(warning);
  }
  if (options_.init_from.empty()) return {};
  Target target = target_;
  target.warns_of_unused = false;
  group_.together("finding what init_from fills", [&] {
    if (options_.init_into.empty()) return;
    Value* part = target.state != nullptr ? target.state->find(options_.init_into) : nullptr;
    const auto* object = part != nullptr ? part->get_if<std::shared_ptr<Stateful>>() : nullptr;
    target = {part != nullptr ? part->get_if<Dict>() : nullptr,
              object != nullptr ? object->get() : nullptr, nullptr, target.allocator};
    if (target.state == nullptr && target.object == nullptr) {
      fail<UsageError>("init_into: the state has no module or dict under {}",
                       quote(options_.init_into));
    }
  });
  const std::string& from = options_.init_from;
  // A URL is reported without its secrets.
  Resumption started{
      .path = names_url(from) ? expand_path(from) : from,
      .report = load_target(run_.stores_, target, from, loading(options_.init_policy))};
  std::string newer = group_.on_root("listing the steps",
                                     [&] { return describe_undrained_steps(run_.files_, from); });
  if (!newer.empty()) started.report.warnings.push_back(std::move(newer));
  return started;
}

// Collective. The step_version() that rank 0 sees.
std::uint64_t Resume::version_of(const std::string& path) const {
  return group_.on_root("listing the steps",
                        [&] { return step_version(run_.stores_.with_new_cache().files(), path); });
}

// Collective. The path by which to load a step. A user may have exported a model into it, which
// does not make the step itself ambiguous.
std::string Resume::source_of(const std::string& path) const {
  return group_.on_root("listing the steps", [&] {
    const Stores listing_once = run_.stores_.with_new_cache();
    Store& files = listing_once.files();
    const bool is_directory = files.kind(path) == PathKind::directory;
    const Names found = all_formats().checkpoint_names(is_directory ? files.list(path) : Names());
    const bool has_rival = found.size() > 1 && std::ranges::count(found, native::kIndexName) > 0;
    return has_rival ? path_inside(path, native::kIndexName, path) : path;
  });
}

LoadOptions Resume::loading(const Policy& policy) const {
  const CheckpointerOptions& options = run_.options_;
  return {.group = options.group,
          .policy = policy,
          .memory = options.memory,
          .threads = options.threads};
}

}  // namespace shardwright
