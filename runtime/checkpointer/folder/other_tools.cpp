#include "runtime/checkpointer/folder/other_tools.h"

#include <algorithm>

#include "formats/registry/folders/other_checkpoints.h"
#include "formats/registry/steps/other_runs.h"
#include "formats/store/paths.h"
#include "runtime/engine/job.h"
#include "runtime/jobs/load/load.h"
#include "runtime/jobs/open/open_together.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/reversed.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

struct Choice {
  /// The steps to try, newest first. There are several only where their names do not tell which is
  /// the one that was asked for.
  std::vector<OtherStep> candidates;
  std::vector<OtherStep> unfinished;
  std::vector<std::string> unnumbered;
};

Choice choose_step(const Directory& run, const ResumeOptions& options) {
  const std::optional<std::int64_t>& wanted = options.step;
  // Whoever starts from one of the folder's own steps has chosen among them.
  if (!wanted && !options.init_from.empty() &&
      is_named_as_progress(path_from(run.path, expand_path(options.init_from))))
    return {};
  Choice choice;
  const std::vector<OtherStep> steps = other_steps_in(run);
  bool has_unknown = false;
  for (const OtherStep& step : reversed(steps)) {
    if (wanted && !step.is_counted && step.number != *wanted) continue;
    const OtherStep::State state = state_of(run, step);
    has_unknown = has_unknown || (state == OtherStep::State::unknown && step.number >= 0);
    if (state == OtherStep::State::unfinished && !wanted) choice.unfinished.push_back(step);
    if (state != OtherStep::State::known || has_unknown) continue;
    choice.candidates.push_back(step);
    if (wanted) continue;
    std::vector<OtherStep> finished = steps;
    std::erase_if(finished, [&](const OtherStep& one) {
      return std::ranges::count(choice.unfinished, one.name, &OtherStep::name) > 0;
    });
    require_sure_order(run, finished, step);
    choice.unnumbered = steps_under_other_names(run);
    break;
  }
  return choice;
}

std::string may_be_later(const std::string& name) {
  return fmt::format(
      "the name of {} does not say whether it is a later step; to go on from that, give it as "
      "init_from in a new folder",
      quote(name));
}

// The step counts of the saved optimizer's parameters, as float64 tensors or as numbers.
Catalog open_step_counts(Job& job, const std::string& path) {
  const Value root = open_together(job, path).root;
  List counts;
  if (const Value* optimizer = root.is<Dict>() ? root.as<Dict>().find("optimizer") : nullptr) {
    walk(*optimizer, [&](const std::string& name, const Value& node) {
      if (last_component(name) != "step") return true;
      if (node.is<std::int64_t>()) counts.push_back(node);
      if (is_tensor(node) && shape_of(node).empty())
        counts.emplace_back(StoredTensor(make_cast_entry(entry_of(node), DType::float64)));
      return false;
    });
  }
  return {Dict{{"counts", std::move(counts)}}};
}

// Collective. Accelerate numbers its saves, and records no step. The optimizer has counted them.
std::int64_t count_steps(Stores stores, const std::string& path, const Group& group) {
  Value whole;
  load_catalog(stores, [&](Job& job) { return open_step_counts(job, path); },
               {nullptr, nullptr, &whole}, path, {group});
  std::int64_t most = -1;
  for (const Value& count : whole.as<Dict>().at("counts").as<List>()) {
    most = std::max(most, count.is<Tensor>()
                              ? static_cast<std::int64_t>(count.as<Tensor>().values<double>()[0])
                              : count.as<std::int64_t>());
  }
  if (most < 0) {
    fail<UsageError>(
        "{}: does not say which step it is, since its name counts saves and its optimizer counts "
        "nothing. To go on from it, give its path as init_from",
        printable(path));
  }
  return most;
}

}  // namespace

Resumption resume_other_tools_step(Stores stores, const std::string& folder,
                                   const std::vector<std::string>& names, const Target& target,
                                   const ResumeOptions& which, const LoadOptions& options) {
  if (names.empty()) return {};
  const Choice choice = options.group.communicator().on_root("looking for other tools' steps", [&] {
    return choose_step({stores.files(), folder, names}, which);
  });
  for (const OtherStep& step : choice.candidates) {
    Resumption resumption;
    resumption.path = path_inside(folder, step.name, folder);
    resumption.step =
        step.is_counted ? count_steps(stores, resumption.path, options.group) : step.number;
    if (which.step && which.step != resumption.step) continue;
    resumption.report = load_target(stores, target, resumption.path, options);
    std::vector<std::string>& warnings = resumption.report.warnings;
    for (const OtherStep& unfinished : choice.unfinished) {
      const std::string reason = quote(unfinished.name) + " was never finished";
      resumption.passed_over.push_back({unfinished.number, reason});
      warnings.push_back("a step was passed over: " + reason);
    }
    for (const std::string& name : choice.unnumbered) warnings.push_back(may_be_later(name));
    return resumption;
  }
  return {};
}

std::string describe_later_step_of_other_tool(const std::vector<std::string>& names,
                                              std::int64_t number, bool is_other_tools) {
  for (const std::string& name : reversed(names)) {
    if (is_other_tools && is_counted_name(name)) return may_be_later(name);
    if (step_in_other_name(name) <= number) continue;
    return fmt::format(
        "step {} is the run's newest, though another tool has left the later {} in its folder; to "
        "go on from that, give it as init_from in a new folder",
        number, quote(name));
  }
  return {};
}

}  // namespace shardwright
