#include "formats/dcp/chunk_frame.h"

#include "formats/frames.h"
#include "formats/malformed.h"
#include "formats/torch/container.h"
#include "shard/geometry.h"

namespace shardwright::dcp {

StoredView ChunkFrame::resolve(const ByteSource& bytes, const SourceFile& file) const try {
  const torch_save::ZipContainer container(bytes, offset, size);
  const auto tensor = torch_save::parse_tensor(container.graph(), container.graph().root());
  if (!tensor) fail<Malformed>("corrupt: holds no tensor");
  if (!tensor->unreadable.empty()) fail<Malformed>("cannot read {}", tensor->unreadable);
  if (tensor->dtype != dtype_ || tensor->cast || tensor->shape != shape) {
    fail<Malformed>("holds {} {}, but the metadata says {} {}", to_string(tensor->dtype),
                    to_string(tensor->shape), to_string(dtype_), to_string(shape));
  }
  const torch_save::StoredRange& storage = container.storage(tensor->storage.key);
  if (storage.compressed) fail<Malformed>("cannot read a compressed (deflated) tensor");
  return torch_save::locate(*tensor, storage);
} catch (const Malformed& fault) {
  fault.blame(fmt::format("{}: the item at offset {}", file.path, offset));
}

void ChunkFrame::encode(BinaryWriter& out) const {
  out.fixed(FrameKind::dcp_chunk);
  out.integer(offset);
  out.integer(size);
  out.fixed(dtype_);
  out.shape(shape);
}

std::shared_ptr<const Frame> ChunkFrame::decode(BinaryReader& in) {
  const std::int64_t begin = in.integer();
  const std::int64_t length = in.integer();
  const auto dtype = in.fixed<DType>();
  return std::make_shared<ChunkFrame>(begin, length, dtype, in.shape());
}

}  // namespace shardwright::dcp
