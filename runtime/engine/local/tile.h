#pragma once

#include <functional>
#include <span>
#include <vector>

#include "runtime/device/host/kernels.h"

namespace shardwright {

/// The work for one cut of a computed piece. Once `inputs` have been filled, by whatever means,
/// compute() gives the values. An input that is computed itself is part of the same tile.
///
/// Kernels run on the host, so a result is the same wherever it goes.
class Tile {
 public:
  using Store = std::function<void(const Piece&)>;

  /// Calls `emit` with cuts of a computed piece whose tiles need at most `room` bytes of scratch,
  /// unless a single element needs more.
  static void cut(const Piece& piece, std::int64_t room,
                  const std::function<void(const Piece&, std::int64_t scratch_size)>& emit);

  /// `scratch` has the size that cut() gave. If `previous` has been computed in the same memory, an
  /// input that it has left there is not read again.
  Tile(const Piece& piece, std::byte* scratch, const Tile* previous = nullptr);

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

  void add(const Piece& piece, bool has_first_input);
  std::byte* take(std::int64_t size);

  std::byte* scratch_;
  std::int64_t used_ = 0;
  std::shared_ptr<const Computation> computation_;
  Box first_input_;
  /// Each after those whose results it reads.
  std::vector<Step> steps_;
};

}  // namespace shardwright
