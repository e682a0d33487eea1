#include "tests/support/naive_read.h"

#include "formats/store/store.h"
#include "shard/binary.h"
#include "shard/geometry.h"
#include "shard/strided_loop.h"

namespace shardwright::test {

std::string naive_read(const Entry& entry, const Box& box) {
  const std::int64_t element = size_of(entry.dtype);
  std::string bytes(numel(box.shape) * element, '?');
  if (box.empty()) return bytes;
  std::vector<Piece> pieces;
  entry.append_pieces(box, {writable_bytes_of(bytes).data(), row_major_strides(box.shape, element)},
                      pieces);
  for (Piece& piece : pieces) {
    std::string stored;
    if (piece.source.file) {
      const auto file = posix_store().open(piece.source.file->path);
      if (piece.source.frame) {
        apply_frame(piece, piece.source.frame->resolve(*file, *piece.source.file));
      }
      stored = file->read_string(piece.offset, source_span(piece.axes, element));
    }
    const std::byte* first =
        piece.source.file ? bytes_of(stored).data() : piece.source.memory.get() + piece.offset;
    for_each_index(piece.axes, first, piece.target,
                   [&](const std::byte* from, std::byte* to) { std::memcpy(to, from, element); });
  }
  return bytes;
}

}  // namespace shardwright::test
