#include "runtime/engine/exchange/order.h"

#include "formats/registry/registry.h"
#include "shard/codec.h"
#include "shard/relay.h"

namespace shardwright {
namespace {

std::int64_t aligned_for(const Piece& piece, std::int64_t offset) {
  const std::int64_t element = size_of(piece.conversion.stored());
  return (offset + element - 1) / element * element;
}

}  // namespace

std::string encode_frame(const Frame* frame) {
  BinaryWriter out;
  if (frame != nullptr) frame->encode(out);
  return out.take();
}

bool PlacedOrder::has_room(const Piece& piece, std::int64_t limit) const {
  return aligned_for(piece, order.size) + stored_bytes(piece) <= limit;
}

// append_pieces() reads these fields back. The target is left out, since only this rank needs it.
void PlacedOrder::add(const Piece& piece) {
  BinaryWriter out;
  out.text(piece.name);
  if (const HeldShard* held = piece.source.held.get()) {
    encode(out, held->tensor);
    encode(out, held->box);
  } else {
    if (const auto& index = piece.source.file->index) order.index = index->path;
    encode(out, piece.source.file->encoding);
    out.text(encode_frame(piece.source.frame.get()));
    encode(out, piece.source.checksum);
  }
  out.integer(piece.offset);
  out.fixed(piece.conversion.stored());
  out.fixed(piece.conversion.ops);
  out.number(piece.axes.size());
  for (const Axis& axis : piece.axes) {
    out.integer(axis.extent);
    out.integer(axis.source_stride);
  }
  order.items += out.bytes();

  Relay relay(piece);
  relay.unpack.offset = aligned_for(piece, order.size);
  order.size = relay.unpack.offset + relay.size;
  unpack.push_back(std::move(relay.unpack));
}

std::byte* PlacedOrder::place_in_target(Device device) const {
  std::int64_t size = 0;
  for (const Piece& piece : unpack) {
    if (!is_plain_run(piece) || piece.target_device != device || piece.offset != size ||
        piece.target != unpack[0].target + size) {
      return nullptr;
    }
    size += piece.axes[0].extent * piece.axes[0].source_stride;
  }
  return unpack[0].target;
}

std::shared_ptr<const SourceFile> OrderReader::file_at(const std::string& path,
                                                       const std::optional<Encoding>& encoding,
                                                       const std::string& index) {
  std::shared_ptr<SourceFile>& file = files_[{path, encoding}];
  if (!file) {
    const auto version = versions_.find(path);
    file = std::make_shared<SourceFile>(
        SourceFile{path, version == versions_.end() ? 0 : version->second, encoding});
  }
  if (!file->index && !index.empty()) file->index = file_at(index);
  return file;
}

void OrderReader::adopt(Piece& piece) {
  Source& source = piece.source;
  source.file = file_at(source.file->path, source.file->encoding,
                        source.file->index ? source.file->index->path : "");
  source.frame = frame_in(*source.file, encode_frame(source.frame.get()));
}

std::shared_ptr<const Frame> OrderReader::frame_in(const SourceFile& file,
                                                   std::string_view encoded) {
  if (encoded.empty()) return nullptr;
  std::shared_ptr<const Frame>& frame = frames_[{&file, std::string(encoded)}];
  if (BinaryReader in(encoded); !frame) frame = decode_frame(in);
  return frame;
}

void OrderReader::append_pieces(const Order& order, std::byte* message, Device device,
                                std::vector<Piece>& pieces) {
  std::int64_t size = 0;
  for (BinaryReader in(order.items); !in.done();) {
    Piece piece;
    piece.name = *names_.emplace(in.text()).first;
    if (order.path.empty()) {
      piece.source.held =
          std::make_shared<HeldShard>(HeldShard{0, decode<std::size_t>(in), decode<Box>(in)});
    } else {
      piece.source.file = file_at(order.path, decode<std::optional<Encoding>>(in), order.index);
      piece.source.frame = frame_in(*piece.source.file, in.text());
      piece.source.checksum = decode<Checksum>(in);
    }
    piece.offset = in.integer();
    piece.conversion = Conversion{in.fixed<DType>(), in.fixed<ElementOps>()};
    for (std::uint64_t left = in.number(); left > 0; --left)
      piece.axes.push_back({in.integer(), in.integer()});

    Relay relay(piece);
    size = aligned_for(piece, size);
    relay.place(message + size, device);
    size += relay.size;
    pieces.push_back(std::move(relay.pack));
  }
}

}  // namespace shardwright
