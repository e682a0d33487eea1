#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include <shardwright/tensor.h>

#include "shard/piece.h"

namespace shardwright {

/// The pages of a load's targets that the kernel has yet to hand over, as after `torch.empty`. A
/// fault for each would take six times as long as the load itself. So they are asked for a block at
/// a time, as huge pages where those fit, by the thread that is about to fill them.
///
/// Only pages that hold elements of a target are asked for, so the resident size grows no more than
/// it would have. All of this is advice: it changes no byte, and the kernel may decline.
class FreshPages {
 public:
  /// Notes a tensor that is going to be filled whole.
  void add(const Tensor& target);
  /// Finds the fresh pages of the tensors that were added since the last call, if there are any.
  /// It then forgets earlier ones. `threads` are going to fill them.
  void survey(std::size_t threads);
  /// Whether the survey found the page fresh at which a piece starts to write. Thread-safe.
  bool starts_in_fresh_page(const Piece& piece) const;
  /// Gets the blocks that a piece writes to, unless another thread has. Thread-safe.
  void fault_in(const Piece& piece);

 private:
  struct Addresses {
    std::uintptr_t begin = 0;
    std::uintptr_t end = 0;
  };

  void survey(Addresses run);
  void fault_in(Addresses block);

  std::vector<Addresses> targets_;
  // In order. None crosses the boundary of a huge page.
  std::vector<Addresses> blocks_;
  std::vector<std::atomic<bool>> is_taken_;
  int advised_runs_ = 0;
  bool may_collapse_ = false;
  // In a row.
  std::atomic<int> slow_collapses_ = 0;
};

}  // namespace shardwright
