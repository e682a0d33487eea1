#pragma once

#include <optional>

#include "formats/common/format.h"

// Telling whether two stored tensors hold the same values, while a checkpoint is being opened. As
// in a save, they do if their row-major bytes have the same CRC-32. The files' own checksums answer
// where they can, and otherwise the PayloadReader does.
namespace shardwright {

/// The piece of a file that holds all of `box`, if the entry has exactly one there.
std::optional<Piece> sole_piece(const Entry& entry, const Box& box);
/// Whether its elements lie end to end, in row-major order.
bool is_row_major(const Piece& piece);
/// Whether this is one of the floating dtypes between which a model's weights get rounded.
bool is_roundable(DType dtype);

/// The stored elements of a piece without a frame, for PayloadReader::digests(); rounded to
/// `precision`, if one is given. It has no checksum, so that a sample costs only its own bytes.
Slot slot_of(const Piece& piece, std::optional<DType> precision = {});

class ReplicaComparer {
 public:
  explicit ReplicaComparer(const OpenContext& context) : payload_(context.payload) {}

  /// Whether two pieces give the same elements, bit for bit, whatever their strides.
  bool are_equal(Piece a, Piece b) const;
  bool have_equal_digests(const Slot& a, const Slot& b) const;

 private:
  PayloadReader& payload_;
};

}  // namespace shardwright
