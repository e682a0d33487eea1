#include "runtime/jobs/average/last_steps.h"

#include <algorithm>

#include "formats/common/publish/lineage.h"
#include "formats/common/publish/step_names.h"
#include "formats/registry/open/open.h"
#include "formats/registry/steps/other_runs.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// Moves the unfinished ones to `unfinished`.
std::vector<OtherStep> finished_steps(const Directory& run, std::vector<OtherStep>& unfinished) {
  std::vector<OtherStep> steps;
  for (const OtherStep& step : other_steps_in(run))
    (state_of(run, step) == OtherStep::State::unfinished ? unfinished : steps).push_back(step);
  if (steps.empty()) return tracked_steps_in(run);
  require_sure_order(run, steps, steps.back());
  // Lightning's last.ckpt is mostly a second copy of a step.
  const std::vector<OtherStep> all = steps;
  std::erase_if(steps, [&](const OtherStep& step) {
    return step.name.starts_with("last") &&
           std::ranges::count(all, step.number, &OtherStep::number) > 1;
  });
  return steps;
}

}  // namespace

ChosenSteps last_steps_of(Store& files, const std::string& path, std::size_t count) {
  Directory run{files, path, files.list(path)};
  run.names = without_steps_left_behind(files, path, without_emptied_steps(run));
  std::vector<OtherStep> unfinished;
  std::vector<OtherStep> steps = finished_steps(run, unfinished);
  const std::vector<SavedStep> own = steps_among(without_unfinished_steps(run));
  if (!steps.empty() && !own.empty()) {
    fail<UsageError>("{}: has steps of two tools, such as {} and {}; list those to average",
                     printable(path), quote(own.back().name), quote(steps.back().name));
  }
  for (const SavedStep& step : own) steps.push_back({step.name, step.number});
  if (steps.size() < count) {
    fail<UsageError>("{}: has {} finished steps, and {} are to be averaged", printable(path),
                     steps.size(), count);
  }
  const std::size_t first = steps.size() - count;
  ChosenSteps chosen;
  for (std::size_t i = first; i < steps.size(); ++i) {
    if (i > 0 && steps[i - 1].number == steps[i].number) {
      fail<UsageError>("{}: {} and {} are the same step; list those to average", printable(path),
                       quote(steps[i - 1].name), quote(steps[i].name));
    }
    chosen.paths.push_back(run.path_of(steps[i].name));
  }
  for (const OtherStep& step : unfinished) {
    if (step.number > steps[first].number)
      chosen.warnings.push_back(fmt::format("{} is unfinished, and is left out", quote(step.name)));
  }
  return chosen;
}

}  // namespace shardwright
