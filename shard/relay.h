#pragma once

#include <functional>

#include "shard/piece.h"

// Cutting pieces into smaller ones, and splitting one into two copies with a buffer between them.
// The cuts never merge axes, so they are also right for a piece whose real strides are not known
// yet (see Source::frame).
namespace shardwright {

/// The part of `piece` that has `count` indices of its outermost axis, from `first` on.
Piece rows_of(const Piece& piece, std::int64_t first, std::int64_t count);

/// The part of `piece` at one index of its outermost axis, without that axis.
Piece row_of(const Piece& piece, std::int64_t index);

/// Calls `emit` with cuts of at most `most` elements, which is at least 1.
void split_piece(const Piece& piece, std::int64_t most, const std::function<void(Piece)>& emit);

/// Cuts a piece wherever its source, at `base` plus its offset, passes a multiple of `stripe`
/// bytes, and calls `emit(number of the stripe, cut)`. An element goes with its first byte, and no
/// cut holds more than `stripe` bytes of elements.
void cut_into_stripes(Piece piece, std::int64_t base, std::int64_t stripe,
                      const std::function<void(std::int64_t, Piece)>& emit);

/// A piece split into two copies: `pack` gathers its stored elements back to back into a buffer of
/// `size` bytes, and `unpack` scatters them into the target. In between, the buffer can travel to
/// another rank or to a GPU.
struct Relay {
  explicit Relay(const Piece& piece);
  /// A relay whose buffer holds the elements after their casts, which `pack` then makes.
  static Relay after_casts(const Piece& piece);
  /// Puts the buffer at `data`, which the caller keeps alive.
  void place(std::byte* data, Device device = {});

  Piece pack;    ///< Applies the element operations.
  Piece unpack;  ///< Casts.
  std::int64_t size = 0;
};

/// Whether a piece turns one run of bytes into the same run elsewhere.
bool is_plain_run(const Piece& piece);
/// The bytes of a piece's elements, as they are stored.
std::int64_t stored_bytes(const Piece& piece);

}  // namespace shardwright
