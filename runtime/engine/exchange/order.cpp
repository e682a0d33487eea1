#include "runtime/engine/exchange/order.h"

#include "formats/registry/frames.h"
#include "shard/relay.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

std::int64_t aligned_for(const Piece& piece, std::int64_t offset) {
  const std::int64_t element = size_of(piece.conversion.stored());
  return (offset + element - 1) / element * element;
}

std::string encode_frame(const Frame* frame) {
  BinaryWriter out;
  if (frame != nullptr) frame->encode(out);
  return out.take();
}

// Field by field: the padding of a struct would make equal orders differ.
void encode_checksum(const Checksum& checksum, BinaryWriter& out) {
  out.fixed(checksum.kind);
  if (checksum.kind == Checksum::Kind::none) return;
  out.fixed(checksum.expected);
  for (const std::int64_t field :
       {checksum.begin, checksum.end, checksum.block_size, checksum.table_offset}) {
    out.integer(field);
  }
  out.number(checksum.salt);
}

Checksum decode_checksum(BinaryReader& in) {
  const auto kind = in.fixed<Checksum::Kind>();
  if (kind == Checksum::Kind::none) return {};
  return {
      kind,       in.fixed<std::uint32_t>(), in.integer(), in.integer(), in.integer(), in.integer(),
      in.number()};
}

void encode_encoding(const std::optional<Encoding>& encoding, BinaryWriter& out) {
  out.fixed(encoding.has_value());
  if (!encoding) return;
  for (const std::int64_t field : {encoding->offset, encoding->stored_size, encoding->size}) {
    out.integer(field);
  }
  out.fixed(encoding->steps);
  out.fixed(encoding->element_size);
}

std::optional<Encoding> decode_encoding(BinaryReader& in) {
  if (!in.fixed<bool>()) return std::nullopt;
  return Encoding{in.integer(), in.integer(), in.integer(), in.fixed<decltype(Encoding::steps)>(),
                  in.fixed<std::uint8_t>()};
}

}  // namespace

void Order::encode(BinaryWriter& out) const {
  out.text(path);
  out.integer(stripe);
  out.fixed(by_nccl);
  out.integer(size);
  out.text(items);
}

Order Order::decode(BinaryReader& in) {
  return {std::string(in.text()), in.integer(), in.fixed<bool>(), in.integer(),
          std::string(in.text())};
}

bool Parcel::has_room(const Piece& piece, std::int64_t limit) const {
  return aligned_for(piece, order.size) +
             element_count(piece.axes) * size_of(piece.conversion.stored()) <=
         limit;
}

void Parcel::add(const Piece& piece) {
  BinaryWriter out;
  out.text(piece.name);
  if (const HeldShard* held = piece.source.held.get()) {
    out.number(held->tensor);
    out.shape(held->box.offset);
    out.shape(held->box.shape);
  } else {
    encode_encoding(piece.source.file->encoding, out);
    out.text(encode_frame(piece.source.frame.get()));
    encode_checksum(piece.source.checksum, out);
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

std::byte* Parcel::place_in_target(Device device) const {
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

const std::shared_ptr<const SourceFile>& OrderReader::file_at(
    const std::string& path, const std::optional<Encoding>& encoding) {
  std::shared_ptr<const SourceFile>& file = files_[{path, encoding}];
  if (!file) {
    const auto version = versions_.find(path);
    file = std::make_shared<SourceFile>(
        SourceFile{path, version == versions_.end() ? 0 : version->second, encoding});
  }
  return file;
}

void OrderReader::adopt(Piece& piece) {
  Source& source = piece.source;
  source.file = file_at(source.file->path, source.file->encoding);
  if (!source.frame) return;
  source.frame =
      frames_.try_emplace({source.file.get(), encode_frame(source.frame.get())}, source.frame)
          .first->second;
}

void OrderReader::append_pieces(const Order& order, std::byte* message, Device device,
                                std::vector<Piece>& pieces) {
  std::int64_t size = 0;
  for (BinaryReader in(order.items); !in.done();) {
    Piece piece;
    piece.name = *names_.emplace(in.text()).first;
    if (order.path.empty()) {
      piece.source.held =
          std::make_shared<HeldShard>(HeldShard{0, in.number(), {in.shape(), in.shape()}});
    } else {
      piece.source.file = file_at(order.path, decode_encoding(in));
      if (BinaryReader frame(in.text()); !frame.done()) piece.source.frame = decode_frame(frame);
      piece.source.checksum = decode_checksum(in);
      adopt(piece);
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
