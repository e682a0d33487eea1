#pragma once

#include <functional>
#include <span>
#include <vector>

#include "runtime/device/host/kernels.h"

namespace shardwright {

/// Some columns of the right half of a low-rank update, which all rows need, in memory.
struct SharedInput {
  bool has(const Computation& of, const Box& wanted) const;

  std::shared_ptr<const Computation> computation;
  Box box;
  Tensor elements;
};

/// The work for one cut of a computed piece. Once `inputs` have been filled, by whatever means,
/// compute() gives the values. An input that is computed itself is part of the same tile.
///
/// Kernels run on the host, so a result is the same wherever it goes.
class Tile {
 public:
  using Store = std::function<void(const Piece&)>;

  /// Cuts a piece that cut_computed() gave further, and calls `emit` with cuts whose tiles need at
  /// most `room` bytes of scratch, unless a single element needs more.
  static void cut(const Piece& piece, std::int64_t room, const SharedInput* shared,
                  const std::function<void(const Piece&, std::int64_t scratch_size)>& emit);

  /// `scratch` has the size that cut() gave for the same `shared`, which may be null.
  Tile(const Piece& piece, std::byte* scratch, const SharedInput* shared = nullptr);

  /// Runs the kernels. `store` must copy a piece of host memory to its target.
  void compute(const Store& store) const;

  /// Pieces into the scratch, of which none is computed.
  std::vector<Piece> inputs;

 private:
  struct Step {
    KernelCall call;
    /// Takes the result to where it is wanted. Its source is null if the kernel puts it there.
    Piece store;
  };

  void add(const Piece& piece, const SharedInput* shared);
  std::byte* take(std::int64_t size);

  std::byte* scratch_;
  std::int64_t used_ = 0;
  std::shared_ptr<const Computation> computation_;
  /// Each after those whose results it reads.
  std::vector<Step> steps_;
};

}  // namespace shardwright
