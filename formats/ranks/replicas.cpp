#include "formats/ranks/replicas.h"

#include <algorithm>

#include "formats/codec/decoder.h"
#include "formats/malformed.h"
#include "shard/binary.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

constexpr std::int64_t kComparedAtOnce = 1 << 20;

class PieceBytes {
 public:
  PieceBytes(FileSystem& files, const Piece& piece)
      : piece_(piece), file_(files.open(piece.source.file->path)) {}

  std::string read(std::int64_t at, std::int64_t size) try {
    const std::optional<Encoding>& encoding = piece_.source.file->encoding;
    if (!encoding) return file_->read_string(piece_.offset + at, size);
    if (!decoder_) decoder_ = make_decoder(*encoding);
    std::string bytes(size, '\0');
    decoder_->read(*file_, piece_.offset + at, writable_bytes_of(bytes));
    return bytes;
  } catch (const Malformed& fault) {
    fault.blame(file_->path());
  }

 private:
  const Piece& piece_;
  std::unique_ptr<File> file_;
  std::unique_ptr<Decoder> decoder_;
};

bool have_one_layout(const Piece& a, const Piece& b) {
  return a.conversion.stored() == b.conversion.stored() && a.conversion.ops == b.conversion.ops &&
         std::equal(a.axes.begin(), a.axes.end(), b.axes.begin(), b.axes.end(),
                    [](const Axis& x, const Axis& y) {
                      return x.extent == y.extent && x.source_stride == y.source_stride;
                    });
}

}  // namespace

bool are_replicas(FileSystem& files, Piece a, Piece b) {
  for (Piece* piece : {&a, &b}) {
    const Source& source = piece->source;
    if (!source.frame) continue;
    apply_frame(*piece, source.frame->resolve(*files.open(source.file->path), *source.file));
  }
  if (!have_one_layout(a, b)) return false;
  const std::int64_t size = source_span(a.axes, size_of(a.conversion.stored()));
  const Checksum& x = a.source.checksum;
  const Checksum& y = b.source.checksum;
  if (x.kind == Checksum::Kind::whole && y.kind == x.kind && x.end - x.begin == y.end - y.begin &&
      a.offset - x.begin == b.offset - y.begin) {
    // The sums of a larger storage may differ outside the piece.
    if (x.expected == y.expected || size == x.end - x.begin) return x.expected == y.expected;
  }
  PieceBytes first(files, a);
  PieceBytes second(files, b);
  for (std::int64_t at = 0; at < size; at += kComparedAtOnce) {
    const std::int64_t count = std::min(kComparedAtOnce, size - at);
    if (first.read(at, count) != second.read(at, count)) return false;
  }
  return true;
}

}  // namespace shardwright
