#pragma once

// runtime/jobs/open/ is how every job starts: all ranks get one catalog for a path, and apply the
// policy to it. It may use all below jobs/. Start with open_together(), below.

#include "formats/registry/steps/step_scope.h"
#include "formats/store/store.h"
#include "runtime/engine/job.h"
#include "runtime/group/communicator.h"
#include "shard/catalog.h"

namespace shardwright {

/// open_checkpoint(), with no other rank, and with an engine for what it asks about payload.
Catalog open_alone(Store& files, const std::string& path, StepScope scope = StepScope::whole);

/// Collective. For a run folder its newest step, as rank 0 sees it, since a job may be adding to
/// it. Any other path as it is.
std::string newest_step_together(Communicator& group, Store& files, const std::string& path);

/// Collective. open_checkpoint(), also where each rank sees only some of the files. Ranks that give
/// one path get one catalog: it is an error if they see different contents there. Adds the files
/// that this rank opened to the job's `versions`.
Catalog open_together(Job& job, Store& files, const std::string& path,
                      StepScope scope = StepScope::whole);
inline Catalog open_together(Job& job, const std::string& path,
                             StepScope scope = StepScope::whole) {
  return open_together(job, job.stores().files(), path, scope);
}

}  // namespace shardwright
