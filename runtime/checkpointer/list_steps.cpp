#include "runtime/checkpointer/list_steps.h"

#include <algorithm>

#include "formats/common/recognize/recognize.h"
#include "formats/registry/open/open.h"
#include "formats/registry/registry.h"
#include "formats/store/paths.h"
#include "runtime/checkpointer/folder/damage.h"
#include "runtime/checkpointer/folder/step_writer.h"
#include "runtime/checkpointer/local/drain_step.h"
#include "runtime/checkpointer/local/survey.h"
#include "shard/fail.h"
#include "shard/reversed.h"

namespace shardwright {
namespace {

void add_size_and_time(Store& files, const std::string& path, ListedStep& step) {
  const PathKind kind = files.kind(path);
  if (kind == PathKind::file) {
    const PathStatus status = files.examine(path);
    step.bytes += status.is_link ? files.open(path)->size() : status.size;
    step.time = std::max(step.time, status.modified);
  } else if (kind == PathKind::directory && (path == step.path || !files.examine(path).is_link)) {
    for (const std::string& name : files.list(path))
      add_size_and_time(files, path_inside(path, name, path), step);
  }
}

std::vector<ListedStep> list_durable_steps(Store& files, const std::string& folder) {
  const std::vector<std::string> finished = list_run(files, folder);
  if (files.kind(folder) == PathKind::missing) return {};
  if (const std::vector<std::string> own = all_formats().checkpoint_names(finished);
      !own.empty() && steps_among(finished).empty()) {
    fail<UsageError>("{}: is a checkpoint, with {}, and no run folder", printable(folder),
                     list_briefly(own));
  }
  std::vector<ListedStep> steps;
  for (const std::string& name : without_emptied_steps({files, folder, files.list(folder)})) {
    const std::vector<SavedStep> saved =
        steps_among({is_set_aside(name) ? name.substr(0, name.find('.')) : name});
    if (saved.empty()) continue;
    ListedStep step{saved[0].number, "durable"};
    step.path = path_inside(folder, name, folder);
    try {
      add_size_and_time(files, step.path, step);
      step.state = is_set_aside(name)                            ? "set aside"
                   : !std::ranges::binary_search(finished, name) ? "unfinished"
                   : is_plainly_damaged(files, step.path)        ? "damaged"
                                                                 : "whole";
    } catch (const IoError&) {
      step.state = "unreadable";
    }
    // A job may have pruned it meanwhile.
    if (step.state == "whole" || files.kind(step.path) != PathKind::missing)
      steps.push_back(std::move(step));
  }
  return steps;
}

std::string word_for(const LocalStep& step) {
  switch (step.state) {
    case LocalStep::State::whole:
      return "whole";
    case LocalStep::State::partial:
      return "partial";
    case LocalStep::State::stale:
      return "stale";
    case LocalStep::State::unrecorded:
      return "unrecorded";
    default:
      return step.is_locked ? "being saved" : "unfinished";
  }
}

}  // namespace

std::string describe_undrained_steps(Store& files, const std::string& given_folder) try {
  const std::string folder = absolute_path(given_folder);
  const Lineage lineage = read_lineage(files, folder);
  if (lineage.branches.empty() || lineage.branches.back().local.empty()) return {};
  Communicator alone;
  const LocalSurvey here =
      survey_hosts(alone, files, path_inside(lineage.last_local(), lineage.name, folder), lineage);
  const std::vector<SavedStep> durable =
      steps_among(lineage.without_left_behind(list_run(files, folder)));
  const auto newest = std::ranges::find_if(here.steps, &LocalStep::was_committed);
  if (!durable.empty() && !here.misses_last_job(lineage)) {
    const std::string last = path_inside(folder, durable.back().name, folder);
    if (newest->number < durable.back().number || is_drained_from(files, last, newest->path))
      return {};
  }
  return fmt::format(
      "{} has {}, and {} on its hosts' own disks. `shardwright steps` lists those, and a "
      "Checkpointer's drain() takes the newest to the run folder",
      printable(given_folder),
      durable.empty() ? "no durable step"
                      : fmt::format("the durable step {}", durable.back().number),
      durable.empty() || !here.misses_last_job(lineage) ? "newer saves" : "perhaps newer ones");
} catch (const Error&) {
  return {};  // Whatever then opens the path says what is wrong with it.
}

StepListing list_steps(Communicator& group, Store& files, const std::string& given_folder,
                       const std::string& local) {
  const std::string folder = absolute_path(given_folder);
  StepListing listing{
      group.on_root("listing the steps", [&] { return list_durable_steps(files, folder); })};
  const Lineage lineage = read_lineage_together(group, files, folder);
  group.on_root("listing the steps", [&] {
    if (lineage.revision == 0 && files.kind(folder) == PathKind::missing)
      fail<IoError>("{}: cannot list: No such file or directory", printable(folder));
  });
  for (ListedStep& step : listing.steps) {
    if (std::ranges::count(lineage.left_behind, base_name(step.path)) > 0) step.state = "stale";
  }
  const std::string root = local.empty() ? lineage.last_local() : absolute_path(local);
  if (names_url(root))
    fail<UsageError>("local steps lie on each host's own disk, not at {}", printable(root));
  if (!lineage.name.empty() && !root.empty()) {
    listing.local_directory = path_inside(root, lineage.name, folder);
    LocalSurvey survey = survey_hosts(group, files, listing.local_directory, lineage);
    mark_replaced_saves(group, files, folder, survey);
    for (const LocalStep& step : reversed(survey.steps)) {
      listing.steps.push_back(
          {step.number, "local", word_for(step), step.bytes, step.time, step.copies, step.path});
    }
    listing.warnings = std::move(survey.faults);
  }
  std::ranges::stable_sort(listing.steps, {}, &ListedStep::number);
  return listing;
}

}  // namespace shardwright
