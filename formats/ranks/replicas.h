#pragma once

#include "formats/io/file_system.h"
#include "shard/entry.h"

namespace shardwright {

/// Whether two pieces of files give the same bytes. Equal checksums settle that; failing those, the
/// payload is read. Pieces with different strides count as different.
bool are_replicas(FileSystem& files, Piece a, Piece b);

}  // namespace shardwright
