#include "runtime/checkpointer/local/pruning.h"

#include <shardwright/error.h>

#include "runtime/checkpointer/local/host_files.h"
#include "runtime/checkpointer/local/hosts.h"

namespace shardwright {
namespace {

bool is_leftover(const LocalStep& step) {
  return !step.is_locked &&
         (step.state == LocalStep::State::unfinished || step.state == LocalStep::State::stale);
}

void remove_chosen(Communicator& group, Store& files, const LocalSurvey& survey,
                   const std::function<bool(const LocalStep&)>& goes) {
  constexpr std::string_view kPhase = "pruning the hosts' disks";
  if (!survey.faults.empty()) throw IoError(survey.faults.front());
  const std::vector<std::string> paths = group.on_root(kPhase, [&] {
    std::vector<std::string> chosen;
    for (const LocalStep& step : survey.steps) {
      if (goes(step)) chosen.push_back(step.path);
    }
    return chosen;
  });
  if (paths.empty()) return;
  group.together(kPhase, [&] {
    if (!leads_host(group)) return;
    for (const std::string& path : paths) remove_local_step(files, path);
  });
}

}  // namespace

void remove_local_leftovers(Communicator& group, Store& files, const LocalSurvey& survey) {
  remove_chosen(group, files, survey, is_leftover);
}

void prune_local_steps(Communicator& group, Store& files, const LocalSurvey& survey,
                       std::int64_t newest, int keep,
                       const std::function<std::set<std::string>()>& pinned) {
  std::set<std::int64_t> kept;
  remove_chosen(group, files, survey, [&](const LocalStep& step) {
    if (!step.was_committed() || step.is_locked || step.number > newest) return is_leftover(step);
    if (std::ssize(kept) >= keep || kept.contains(step.number))
      return !pinned().contains(step.path);
    if (step.state == LocalStep::State::whole) kept.insert(step.number);
    return false;
  });
}

}  // namespace shardwright
