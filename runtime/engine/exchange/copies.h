#pragma once

#include <map>

#include "runtime/engine/local/engine.h"
#include "runtime/group/communicator.h"

namespace shardwright {

/// Collective. Where ranks see separate copies of a file among their `sources`, by path, as on
/// node-local disks, compares them, and throws FormatError if they differ. Two steps of one run
/// have equal headers, and would otherwise be mixed in silence.
///
/// Copies are compared whole. Samples are enough where the catalog has the payload's checksums,
/// where all ranks reach the file over a network, or where the engine is told not to verify.
void require_equal_copies(Communicator& group, Stores stores, Engine& engine,
                          const std::map<std::string, Source>& sources);

}  // namespace shardwright
