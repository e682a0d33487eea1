#include "runtime/checkpointer/run.h"

#include <fmt/format.h>

#include <algorithm>
#include <thread>

#include "formats/common/recognize/recognize.h"
#include "formats/native/tables.h"
#include "formats/registry/open/open.h"
#include "formats/registry/registry.h"
#include "formats/store/paths.h"
#include "formats/store/urls.h"
#include "runtime/checkpointer/damage.h"
#include "runtime/checkpointer/first_start.h"
#include "runtime/checkpointer/other_tools.h"
#include "runtime/group/communicator.h"
#include "runtime/jobs/load/load.h"
#include "runtime/jobs/save/background_save.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

using Names = std::vector<std::string>;

// An error of the operating system may pass, as ESTALE or EMFILE does. All ranks get the same
// errors, and so retry together.
class Retries {
 public:
  /// Waits before another try, unless there have been enough.
  bool pause() {
    if (used_ == kPausesInMs.size()) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(kPausesInMs[used_++]));
    return true;
  }

 private:
  static constexpr std::array kPausesInMs{100, 500, 2000};
  std::size_t used_ = 0;
};

template <class Attempt>
auto with_retries(const Attempt& attempt) {
  for (Retries retries;;) {
    try {
      return attempt();
    } catch (const IoError&) {
      if (!retries.pause()) throw;
    }
  }
}

// Tells what a load that failed may have left in the target.
class Overwriting {
 public:
  void note(const LoadReport& report) {
    if (!spared_) spared_ = report.missing;
    std::erase_if(*spared_, [&](const std::string& name) {
      return std::ranges::find(report.missing, name) == report.missing.end();
    });
  }

  bool has_begun() const { return spared_.has_value(); }

  // What an older step lacks, with the policy's leave, it cannot put right.
  void require_covered_by(const LoadReport& report, const std::string& path) const {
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

 private:
  std::optional<Names> spared_;
};

std::string reason_of(const Error& error) {
  std::string reason = error.what();
  if (reason.ends_with(kPartlyOverwritten))
    reason.resize(reason.size() - kPartlyOverwritten.size());
  return reason;
}

// Within the catch block of `error`.
[[noreturn]] void fail_unreadable(const Error& error, std::int64_t step,
                                  const Overwriting& overwriting) {
  Outcome failure = Outcome::of_current_exception();
  failure.text = fmt::format(
      "step {} cannot be read, and is not known to be damaged, so no older step is taken in its "
      "place. Put this right, or name the step to resume from: {}{}",
      step, reason_of(error), overwriting.has_begun() ? kPartlyOverwritten : "");
  failure.raise();
}

[[noreturn]] void fail_all_damaged(const std::string& folder, const Resumption& resumption) {
  std::string reasons;
  for (const auto& [step, reason] : resumption.passed_over)
    reasons += fmt::format("\n  step {}: {}", step, reason);
  fail<FormatError>("{}: none of its steps can be loaded:{}", printable(folder), reasons);
}

[[noreturn]] void fail_no_such_step(const std::string& folder, std::int64_t wanted,
                                    const std::vector<SavedStep>& steps) {
  Names names;
  for (auto step = steps.rbegin(); step != steps.rend(); ++step) names.push_back(step->name);
  fail<UsageError>("{}: has no step {}; it has {}", printable(folder), wanted,
                   names.empty() ? "none" : list_briefly(names));
}

}  // namespace

Run::Run(Stores stores, const std::string& folder, CheckpointerOptions options)
    : stores_(stores),
      options_(std::move(options)),
      folder_(absolute_path(folder)),
      history_(
          std::make_shared<RunHistory>(RunHistory{folder_, options_.keep, options_.keep_every})) {
  if (folder_.empty()) fail<UsageError>("the run folder's path is empty");
  if (is_url(folder_)) files_.abilities(folder_);  // It refuses a place that can only be read.
  if (options_.keep < 0 || options_.keep_every < 0)
    fail<UsageError>("keep and keep_every must not be negative");
  if (options_.keep == 0 && options_.keep_every > 0)
    fail<UsageError>("keep_every needs keep, without which every step stays");
}

Names Run::list(std::string_view arguments) const {
  const auto refuse = [](const std::string& own, int rank, const std::string& other) {
    fail<UsageError>("all ranks share one run, but rank 0 names {} and rank {} names {}", own, rank,
                     other);
  };
  const auto look = [&] {
    const PathKind kind = files_.kind(folder_);
    if (kind == PathKind::missing) return Names();
    if (kind != PathKind::directory) {
      fail<UsageError>(
          "{}: is a file, and no run folder. To start from a checkpoint, give it as init_from",
          printable(folder_));
    }
    const Names names = without_unfinished_steps({files_, folder_, files_.list(folder_)});
    return without_emptied_steps({files_, folder_, names});
  };
  return with_retries([&] {
    return group().agree(
        "listing the steps", [&] { return printable(folder_) + std::string(arguments); }, refuse,
        look);
  });
}

std::uint64_t Run::version_of(const std::string& path) const {
  return group().on_root("listing the steps",
                         [&] { return step_version(stores_.with_new_cache().files(), path); });
}

// A user may have exported a model into the step, which does not make the step itself ambiguous.
std::string Run::source_of(const std::string& path) const {
  return group().on_root("listing the steps", [&] {
    const Stores listing_once = stores_.with_new_cache();
    Store& files = listing_once.files();
    const bool is_directory = files.kind(path) == PathKind::directory;
    const Names found = all_formats().checkpoint_names(is_directory ? files.list(path) : Names());
    const bool has_rival = found.size() > 1 && std::ranges::count(found, native::kIndexName) > 0;
    return has_rival ? path_inside(path, native::kIndexName, path) : path;
  });
}

bool Run::is_damaged(const std::string& path, const Error& error) const {
  return group().on_root("examining a step", [&] { return is_proven_damage(files_, path, error); });
}

void Run::wait() const { BackgroundSave::finish_pending(options_.group, folder_); }

std::vector<std::int64_t> Run::steps() const {
  std::vector<std::int64_t> numbers;
  for (const SavedStep& step : steps_among(list(""))) {
    if (numbers.empty() || numbers.back() != step.number) numbers.push_back(step.number);
  }
  return numbers;
}

LoadOptions Run::loading(const Policy& policy) const {
  return {.group = options_.group,
          .policy = policy,
          .memory = options_.memory,
          .threads = options_.threads};
}

void Run::remember(const std::vector<SavedStep>& steps) {
  history_->known.emplace();
  for (const SavedStep& step : steps) history_->known->insert(step.number);
}

Resumption Run::start_afresh(Target target, const ResumeOptions& options, const Names& names) {
  const auto check = [&] {
    require_first_start(files_, folder_, names, expand_path(options.init_from));
  };
  with_retries([&] { group().on_root("looking for checkpoints", check); });
  remember({});
  if (options.init_from.empty()) return {};
  group().together("finding what init_from fills", [&] {
    if (options.init_into.empty()) return;
    Value* part = target.state != nullptr ? target.state->find(options.init_into) : nullptr;
    const auto* object = part != nullptr ? part->get_if<std::shared_ptr<Stateful>>() : nullptr;
    target = {part != nullptr ? part->get_if<Dict>() : nullptr,
              object != nullptr ? object->get() : nullptr, nullptr, target.allocator};
    if (target.state == nullptr && target.object == nullptr) {
      fail<UsageError>("init_into: the state has no module or dict under {}",
                       quote(options.init_into));
    }
  });
  // A URL is reported without its secrets.
  return {.path = names_url(options.init_from) ? expand_path(options.init_from) : options.init_from,
          .report = load_target(stores_, target, options.init_from, loading(options.init_policy))};
}

// Rank 0 lists the steps, and all ranks try to load the newest. If that fails, the cause decides:
//
// - The step has gone or changed, as when the job before this one is still ending: look again.
// - The storage gave an error that may pass: pause, and try again a few times.
// - The step is proven to be damaged: note that, and try the one before it.
// - Anything else: fail. Going back would silently throw away training that may be sound.
//
// A load that failed may have written part of the target, so an older step must cover all of that.
Resumption Run::resume(const Target& target, const ResumeOptions& options) {
  wait();
  const std::string arguments =
      (options.step ? fmt::format(" at step {}", *options.step) : "") +
      (options.init_from.empty() ? "" : " from " + printable(options.init_from));
  Resumption resumption;
  Overwriting overwriting;
  std::set<std::string> damaged;
  Retries retries;
  Target whole_state = target;
  whole_state.warns_of_unused = true;
  // Each try looks again, since a job that is still ending may have replaced what was there.
  for (bool is_first_try = true;; is_first_try = false) {
    const Names names = list(arguments);
    const std::vector<SavedStep> steps = steps_among(names);
    const auto step = std::find_if(steps.rbegin(), steps.rend(), [&](const SavedStep& saved) {
      return !damaged.contains(saved.name) && options.step.value_or(saved.number) == saved.number;
    });
    if (step == steps.rend()) {
      if (!damaged.empty()) fail_all_damaged(folder_, resumption);
      if (!is_first_try) {
        fail<IoError>("{}: its steps were removed while one was being read{}", printable(folder_),
                      kPartlyOverwritten);
      }
      resumption = resume_other_tools_step(stores_, folder_, names, whole_state, options,
                                           loading(options.policy));
      if (!resumption.path.empty()) {
        remember(steps);
        history_->base = *resumption.step;
        return resumption;
      }
      if (options.step) fail_no_such_step(folder_, *options.step, steps);
      return start_afresh(target, options, names);
    }
    const std::string path = path_inside(folder_, step->name, folder_);
    const std::uint64_t version = version_of(path);
    try {
      resumption.report = load_target(stores_, whole_state, source_of(path),
                                      loading(options.policy), [&](const LoadReport& matched) {
                                        overwriting.require_covered_by(matched, path);
                                        overwriting.note(matched);
                                      });
      resumption.step = step->number;
      resumption.path = path;
      remember(steps);
      history_->base = step->number;
      history_->base_version = version;
      if (std::string later = describe_later_step_of_other_tool(
              names, step->number, resumption.report.format != default_format().name);
          !options.step && !later.empty())
        resumption.report.warnings.push_back(std::move(later));
      break;
    } catch (const Error& error) {
      const bool is_io_error = dynamic_cast<const IoError*>(&error) != nullptr;
      if (!is_io_error && dynamic_cast<const FormatError*>(&error) == nullptr) throw;
      if (options.step) {
        if (is_io_error && retries.pause()) continue;
        throw;
      }
      // A step that the other job has removed or saved again is not damaged.
      if (std::ranges::count(list(arguments), step->name) == 0 || version_of(path) != version)
        continue;
      if (is_io_error && retries.pause()) continue;
      if (!is_damaged(path, error)) fail_unreadable(error, step->number, overwriting);
      retries = {};
      damaged.insert(step->name);
      resumption.passed_over.push_back({step->number, reason_of(error)});
    }
  }
  Names& warnings = resumption.report.warnings;
  auto place = warnings.begin();
  for (const auto& [step, reason] : resumption.passed_over)
    place = warnings.insert(place, fmt::format("step {} was passed over: {}", step, reason)) + 1;
  return resumption;
}

SaveTask Run::task_for(std::int64_t step, const Dict& state) const {
  return {.stores = stores_,
          .state =
              [&state, step] {
                if (step < 0) fail<UsageError>("a step cannot be negative, as {} is", step);
                return state;
              },
          .path = path_inside(folder_, step_name(step), folder_),
          .options = SaveOptions{.group = options_.group,
                                 .format = std::string(default_format().name),
                                 .memory = options_.memory,
                                 .threads = options_.threads},
          .make_writer =
              [step, history = history_](const WriteRequest& request) {
                return make_step_writer(request, step, history);
              }};
}

SaveReport Run::save(std::int64_t step, const Dict& state) {
  return save_now(task_for(step, state));
}

PendingSave Run::async_save(std::int64_t step, const Dict& state) {
  return save_behind(task_for(step, state));
}

}  // namespace shardwright
