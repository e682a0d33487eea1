#pragma once

#include <memory>

#include "shard/binary.h"
#include "shard/piece.h"

namespace shardwright {

/// The frame that another rank encoded. Only DCP has any.
std::shared_ptr<const Frame> decode_frame(BinaryReader& in);

}  // namespace shardwright
