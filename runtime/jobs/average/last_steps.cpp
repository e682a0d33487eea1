#include "runtime/jobs/average/last_steps.h"

#include "formats/common/publish/step_names.h"
#include "formats/registry/open/open.h"
#include "formats/registry/steps/other_runs.h"
#include "shard/fail.h"

namespace shardwright {

std::vector<std::string> last_steps_of(Store& files, const std::string& path, std::size_t count) {
  Directory run{files, path, files.list(path)};
  run.names = without_emptied_steps(run);
  std::vector<std::string> names;
  for (const SavedStep& step : steps_among(without_unfinished_steps(run)))
    names.push_back(step.name);
  std::vector<OtherStep> others = other_steps_in(run);
  std::erase_if(others, [&](const OtherStep& step) {
    return state_of(run, step) == OtherStep::State::unfinished;
  });
  if (!others.empty() && !names.empty()) {
    fail<UsageError>("{}: has steps of two tools, such as {} and {}; list those to average",
                     printable(path), quote(names.back()), quote(others.back().name));
  }
  if (!others.empty()) require_sure_order(run, others, others.back());
  for (const OtherStep& step : others) names.push_back(step.name);
  if (names.size() < count) {
    fail<UsageError>("{}: has {} finished steps, and {} are to be averaged", printable(path),
                     names.size(), count);
  }
  return run.paths_of({names.end() - std::ptrdiff_t(count), names.end()});
}

}  // namespace shardwright
