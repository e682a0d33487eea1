#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "shard/binary.h"
#include "shard/piece.h"

namespace shardwright {

/// What one rank asks of another, to be sent as one message: the stored elements of some pieces,
/// back to back.
struct Order {
  /// Of the file, or empty for shards in the other rank's memory.
  std::string path;
  /// The file's stripe, or else the order's place among those for that rank.
  std::int64_t stripe = 0;
  /// Whether it travels in device memory.
  bool by_nccl = false;
  std::int64_t size = 0;
  /// The pieces, encoded. Ranks that want the same elements have the same text here.
  std::string items;
  /// The path of SourceFile::index, or empty.
  std::string index;
};

/// An order that this rank places with another, and what it does with the answer.
struct PlacedOrder {
  Order order;
  /// Their offsets count from the start of the message.
  std::vector<Piece> unpack;

  /// Whether the piece would leave the message within `limit` bytes.
  bool has_room(const Piece& piece, std::int64_t limit) const;
  void add(const Piece& piece);
  /// The place in a target that the message is an image of, if there is one on `device`.
  std::byte* place_in_target(Device device) const;
};

/// Empty for null.
std::string encode_frame(const Frame* frame);

/// File::version() of some files, by path.
using FileVersions = std::unordered_map<std::string, std::uint64_t>;

/// Turns orders back into pieces, which it must outlive.
class OrderReader {
 public:
  explicit OrderReader(const FileVersions& versions) : versions_(versions) {}

  /// Appends the pieces that fill the order's message at `message`.
  void append_pieces(const Order& order, std::byte* message, Device device,
                     std::vector<Piece>& pieces);
  /// Makes a piece of this rank's own refer to the same objects as others' pieces, so that the
  /// planner sees that they share bytes.
  void adopt(Piece& piece);

  /// `index` is as Order::index.
  std::shared_ptr<const SourceFile> file_at(const std::string& path,
                                            const std::optional<Encoding>& encoding = {},
                                            const std::string& index = {});

  /// The frame that encode_frame() gave, in a file that file_at() gave.
  std::shared_ptr<const Frame> frame_in(const SourceFile& file, std::string_view encoded);

 private:
  const FileVersions& versions_;
  std::map<std::pair<std::string, std::optional<Encoding>>, std::shared_ptr<SourceFile>> files_;
  std::map<std::pair<const SourceFile*, std::string>, std::shared_ptr<const Frame>> frames_;
  std::unordered_set<std::string> names_;
};

}  // namespace shardwright
