#pragma once

#include "formats/common/ranks/piece_reader.h"

namespace shardwright {

/// Whether two pieces of one shape give the same elements, bit for bit, whatever their strides.
/// Checksums settle that where they can; otherwise the payload is read.
bool are_replicas(PieceReader& reader, Piece a, Piece b);

}  // namespace shardwright
