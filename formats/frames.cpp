#include "formats/frames.h"

#include "formats/dcp/chunk_frame.h"

namespace shardwright {

std::shared_ptr<const Frame> decode_frame(BinaryReader& in) {
  if (in.fixed<FrameKind>() == FrameKind::dcp_chunk) return dcp::ChunkFrame::decode(in);
  in.corrupt("an unknown kind of frame");
}

}  // namespace shardwright
