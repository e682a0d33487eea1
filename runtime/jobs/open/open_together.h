#pragma once

#include "formats/store/store.h"
#include "runtime/engine/job.h"
#include "runtime/group/communicator.h"
#include "shard/catalog.h"

namespace shardwright {

/// Collective. For a run folder its newest step, as rank 0 sees it, since a job may be adding to
/// it. Any other path as it is.
std::string newest_step_together(Communicator& group, Store& files, const std::string& path);

/// Collective. open_checkpoint(), also where each rank sees only some of the files. Ranks that give
/// one path get one catalog: it is an error if they see different contents there. Adds the files
/// that this rank opened to the job's `versions`.
Catalog open_together(Job& job, const std::string& path);

}  // namespace shardwright
