#pragma once

#include "runtime/engine/engine.h"
#include "runtime/group/communicator.h"

namespace shardwright {

/// Collective. Where ranks see separate copies of a file that their pieces need, as on node-local
/// disks, compares their sizes and samples of their bytes. Throws FormatError if those differ. Two
/// steps of one run have equal headers, and would otherwise be mixed in silence.
void require_equal_copies(Communicator& group, FileSystem& files, Engine& engine,
                          const std::vector<Piece>& pieces);

}  // namespace shardwright
