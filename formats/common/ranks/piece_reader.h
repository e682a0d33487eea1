#pragma once

#include <map>
#include <optional>

#include "formats/common/codec/decoder.h"
#include "formats/store/store.h"
#include "shard/entry.h"

// Reading a little payload while a checkpoint is being opened, to tell which tensors are equal.
namespace shardwright {

/// The piece of a file that holds all of `box`, if the entry has exactly one there.
std::optional<Piece> sole_piece(const Entry& entry, const Box& box);
/// Whether its elements lie end to end, in row-major order.
bool is_row_major(const Piece& piece);

/// Reads pieces of files in about a MiB of memory, and keeps the last few files open.
class PieceReader {
 public:
  explicit PieceReader(Store& files) : files_(files) {}

  /// Gives a framed piece its real layout, which the calls below need.
  void resolve_frame(Piece& piece);
  /// Whether `size` stored bytes, from the first element of each, are equal.
  bool have_equal_bytes(const Piece& a, const Piece& b, std::int64_t size);
  /// A 64-bit digest of the values and their row-major positions, whatever the strides and the byte
  /// order. With a `precision`, floating-point values are first rounded to it. That and the piece's
  /// own dtype must then be float16, bfloat16, float32 or float64.
  std::uint64_t digest(const Piece& piece, std::optional<DType> precision = {});

 private:
  class Stream;
  std::shared_ptr<const File> open(const std::string& path);

  Store& files_;
  std::map<std::string, std::shared_ptr<const File>> open_;
};

/// Whether PieceReader::digest() can round from and to this dtype.
bool is_roundable(DType dtype);

}  // namespace shardwright
