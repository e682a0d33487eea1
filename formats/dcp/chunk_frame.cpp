#include "formats/dcp/chunk_frame.h"

#include <deque>

#include "formats/common/codec/decoder.h"
#include "formats/common/malformed.h"
#include "formats/dcp/dcp.h"
#include "formats/dcp/wrapping.h"
#include "shard/geometry.h"

namespace shardwright::dcp {
namespace {

// Room for the zip around a tensor.
constexpr std::int64_t kLargestWrapping = 1 << 20;
constexpr std::size_t kMostWrappings = 16;

}  // namespace

StoredView ChunkFrame::locate(const torch_save::Container& container) const {
  const auto tensor = torch_save::parse_tensor(container.graph(), container.graph().root());
  if (!tensor) fail<Malformed>("corrupt: holds no tensor");
  if (!tensor->unreadable.empty()) fail<Malformed>("cannot read {}", tensor->unreadable);
  if (tensor->dtype != dtype_ || tensor->cast || tensor->shape != shape) {
    fail<Malformed>("holds {} {}, but the metadata says {} {}", to_string(tensor->dtype),
                    to_string(tensor->shape), to_string(dtype_), to_string(shape));
  }
  const torch_save::StoredRange& storage = container.storage(tensor->storage.key);
  if (storage.encoding) fail<Malformed>("cannot read a compressed (deflated) tensor");
  return torch_save::locate(*tensor, storage);
}

// There may be a million of these, in a few kinds.
StoredView ChunkFrame::resolve_small(const ByteSource& bytes) const {
  thread_local std::deque<Wrapping> known;
  for (const Wrapping& wrapping : known) {
    if (auto view = wrapping.resolve(*this, dtype_, bytes)) return *std::move(view);
  }
  const torch_save::ZipContainer container(bytes, offset, size);
  StoredView view = locate(container);
  if (auto wrapping = Wrapping::of(*this, dtype_, bytes, container, view)) {
    if (known.size() == kMostWrappings) known.pop_back();
    known.push_front(*std::move(wrapping));
  }
  return view;
}

StoredView ChunkFrame::resolve(const ByteSource& bytes, const SourceFile& file) const try {
  if (is_small() && bytes.is_in_memory()) return resolve_small(bytes);
  if (!is_encoded) return locate(torch_save::ZipContainer(bytes, offset, size));
  // PyTorch copies a view out of a larger storage before it saves it.
  const std::int64_t payload = std::min(numel(shape) * size_of(dtype_), std::int64_t{1} << 62);
  const DecodedBytes decoded(bytes, offset, size, payload + kLargestWrapping);
  StoredView view =
      locate(torch_save::ZipContainer(decoded, 0, decoded.encoding().size, most_expanded(0)));
  view.source.file = encoded_source(file, decoded.encoding());
  return view;
} catch (const Malformed& fault) {
  fault.blame(fmt::format("{}: the item at offset {}", file.path, offset));
}

void ChunkFrame::encode(BinaryWriter& out) const {
  out.text(kFormatName);
  out.integer(offset);
  out.integer(size);
  out.fixed(dtype_);
  out.fixed(is_encoded);
  out.shape(shape);
}

std::shared_ptr<const Frame> ChunkFrame::decode(BinaryReader& in) {
  const std::int64_t begin = in.integer();
  const std::int64_t length = in.integer();
  const auto dtype = in.fixed<DType>();
  const bool is_zstd = in.fixed<bool>();
  return std::make_shared<ChunkFrame>(begin, length, dtype, in.shape(), is_zstd);
}

}  // namespace shardwright::dcp
