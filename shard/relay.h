#pragma once

#include <functional>

#include "shard/piece.h"

namespace shardwright {

// Cutting pieces, and sending them by way of a buffer. None of this merges axes, so it also holds
// for pieces whose layout is still imagined.

/// Indices `first` to `first + count` of the outermost axis.
Piece rows_of(const Piece& piece, std::int64_t first, std::int64_t count);

/// Calls `emit` with cuts of at most `most` elements, which is at least 1.
void split_piece(const Piece& piece, std::int64_t most, const std::function<void(Piece)>& emit);

/// Cuts a piece wherever its source, at `base` plus its offset, passes a multiple of `stripe`
/// bytes, and calls `emit(number of the stripe, cut)`. An element goes with its first byte, and no
/// cut holds more than `stripe` bytes of elements.
void cut_into_stripes(Piece piece, std::int64_t base, std::int64_t stripe,
                      const std::function<void(std::int64_t, Piece)>& emit);

/// A piece as two, with its stored elements back to back in a buffer between them.
struct Relay {
  explicit Relay(const Piece& piece);
  /// The same with the results in the buffer, so that `pack` casts too.
  static Relay after_casts(const Piece& piece);
  /// Puts the buffer at `data`, which the caller keeps alive.
  void place(std::byte* data, Device device = {});

  Piece pack;    ///< Applies the element operations.
  Piece unpack;  ///< Casts.
  std::int64_t size = 0;
};

/// Whether a piece turns one run of bytes into the same run elsewhere.
bool is_plain_run(const Piece& piece);

}  // namespace shardwright
