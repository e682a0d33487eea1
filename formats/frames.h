#pragma once

#include <memory>

#include "shard/binary.h"
#include "shard/piece.h"

namespace shardwright {

/// The first byte that Frame::encode() writes.
enum class FrameKind : char { dcp_chunk };

/// The frame that another rank encoded.
std::shared_ptr<const Frame> decode_frame(BinaryReader& in);

}  // namespace shardwright
