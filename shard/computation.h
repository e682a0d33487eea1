#pragma once

#include <functional>
#include <variant>

#include "shard/entry.h"

// Tensors whose elements are computed from those of others. Each element depends on its position
// and the inputs alone, so results are the same however the work is cut between ranks and threads.
//
// A computed entry answers with pieces like any other, so views and casts work on it. The engine
// cuts such a piece into tiles, and for each reads the inputs that the tile needs into scratch
// memory, runs the kernel, and stores the result (runtime/engine/local/tile.h).
namespace shardwright {

/// codes * scales, in float32. The inputs are the codes, and a scale for each block of the result.
/// A uint8 scale is a bare exponent.
struct Dequantization {
  /// The last block of a dimension may be short.
  Shape block;
  /// Whether each byte of the codes holds two float4 values, the first in its low half.
  bool is_packed = false;
};

/// base + scale * (left @ right), in float32. The inputs are right, left and base: matrices, of
/// which the first two are float32.
struct LowRankUpdate {
  float scale = 1;
};

/// The sum of weights[i] * input i, over `divisor`, in a type that is wider than any input's.
struct WeightedSum {
  std::vector<double> weights;
  double divisor = 1;
};

struct Computation {
  /// The box of each input that a box of the result needs.
  std::vector<Box> input_boxes(const Box& box) const;
  /// A text that is equal for two kernels only if they make the same of equal inputs.
  std::string description() const;

  std::variant<Dequantization, LowRankUpdate, WeightedSum> kernel;
  std::vector<EntryPtr> inputs;
  Shape shape;
  /// Whether the entry's dtype is only a default. If a cast to another floating-point dtype
  /// follows, the result is then rounded straight to that one, and so only once.
  bool has_default_dtype = false;
};

/// Whether a kernel can read and give this dtype: a float of at least 16 bits, or a pair of those.
bool is_computable(DType dtype);

/// The caller has checked that the inputs fit the kernel. It has any input's defect.
EntryPtr make_computed_entry(Computation computation, DType dtype, Role role = Role::plain);

/// `entry` as the input of a computation. One that is computed itself, with a default dtype, then
/// gives float32, so that its values are not rounded on the way.
EntryPtr unrounded(const EntryPtr& entry);

/// The smallest box of its computation's result that holds the elements of a computed piece.
Box computed_box(const Piece& piece);

/// Cuts a computed piece so that no cut's box has more than `most` elements, or a long stretch of
/// them that the piece does not want.
void cut_computed(Piece piece, std::int64_t most, const std::function<void(Piece)>& emit);

/// Calls `visit` with a piece that is not computed. For one that is, it gets the pieces of files
/// and memory that it is computed from, whose targets mean nothing.
void for_each_stored(const Piece& piece, const std::function<void(const Piece&)>& visit);

}  // namespace shardwright
