#include "runtime/jobs/save/snapshot.h"

#include "formats/registry/registry.h"
#include "formats/store/paths.h"
#include "runtime/jobs/save/outline.h"
#include "runtime/jobs/save/save_plan.h"
#include "runtime/jobs/save/settled_tensors.h"
#include "runtime/jobs/save/staging.h"
#include "runtime/state/union/rank_state.h"

namespace shardwright {

std::pair<SavePlan, CompleteRequest> Snapshot::take(const SaveTask& task, Engine& engine,
                                                    UnionCache& whole) {
  Communicator& group = task.options.group.communicator();
  const Format* format = nullptr;
  Value own;
  std::string outline;
  const auto is_as_before = [&] {
    expand_path(task.path);  // A bad path is refused by this call, and not behind it.
    format = &format_to_write(task.options.format, task.path);
    own = flatten_state(task.state(), group.rank(), group.size(), /*packs=*/true);
    // A model's folder or a policy gives other names than the state's, so nothing counts as
    // settled.
    if (!format->is_model_folder && !task.has_policy()) outline = outline_of(own);
    return !outline.empty() && outline == outline_;
  };
  const bool is_repeated = group.reduce("collecting the state", is_as_before,
                                        [](bool& all, bool later) { all = all && later; });

  std::vector<Piece> pieces;
  const auto split_own = [&] { return settled_->split(own.as<Dict>(), pieces); };
  SaveTask planned = task;
  planned.state = is_repeated ? std::function<Dict()>(split_own) : [&] { return own.as<Dict>(); };
  SavePlan plan = plan_save(planned, engine, is_repeated ? rest_cache_ : whole);
  plan.report.reused_plan = plan.report.reused_plan || is_repeated;

  group.together("copying the state", [&] {
    if (!is_repeated) {
      outline_.clear();
      settled_.reset();  // It keeps the staging memory, which may have to make way for more.
      settled_ = outline.empty() ? std::make_shared<SettledTensors>()
                                 : std::make_shared<SettledTensors>(plan, own, settled_staging_);
      split_own();
      outline_ = std::move(outline);
    }
    engine.run(engine.prepare(std::move(pieces)));
    stage(plan.request, group.rank(), format->holds_replicas, engine, rest_staging_);
  });
  return {std::move(plan), [settled = settled_](WriteRequest& rest) { settled->join(rest); }};
}

}  // namespace shardwright
