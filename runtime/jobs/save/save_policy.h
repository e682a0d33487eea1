#pragma once

#include "runtime/jobs/save/save_plan.h"

namespace shardwright {

/// Collective. Applies the task's policies, if it has any, to the plan of its state.
///
/// The rules work on the union of the ranks' states, as they do on a file's catalog. Where each
/// tensor that they make is put together from boxes that some rank holds, that rank writes them
/// from its own memory. Otherwise the save goes on as a conversion does, through the exchange.
void apply_policies(const SaveTask& task, SavePlan& plan, Job& job);

}  // namespace shardwright
