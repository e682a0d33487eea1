#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace shardwright::profile {

struct SmallBlock {
  std::uintptr_t address = 0;
  std::uint32_t size = 0;
  std::uint32_t preexisting = 0;
  std::uint32_t site = 0;
};

/// Blocks by address, in a hash table with linear probing. A table with a node for each block would
/// double the calls of malloc, and scatter its nodes among the program's own blocks.
class SmallBlocks {
 public:
  /// The block's address must not be 0, nor in the table already.
  void insert(const SmallBlock& block) {
    if (2 * (count_ + 1) > slots_.size()) grow();
    slots_[slot_of(block.address)] = block;
    ++count_;
  }

  /// Removes the block at this address, if there is one.
  std::optional<SmallBlock> take(std::uintptr_t address) {
    std::size_t gap = slot_of(address);
    const SmallBlock block = slots_[gap];
    if (block.address == 0) return {};
    // A search stops at an empty slot, so blocks that were probed past the gap move up into it.
    for (std::size_t i = after(gap); slots_[i].address != 0; i = after(i)) {
      if (((i - home_of(slots_[i].address)) & mask()) >= ((i - gap) & mask()))
        slots_[std::exchange(gap, i)] = slots_[i];
    }
    slots_[gap] = {};
    --count_;
    return block;
  }

 private:
  std::size_t mask() const { return slots_.size() - 1; }
  std::size_t after(std::size_t slot) const { return (slot + 1) & mask(); }
  std::size_t home_of(std::uintptr_t address) const {
    return (address * 0x9e3779b97f4a7c15 >> 32) & mask();
  }

  // Where the address is, or would go.
  std::size_t slot_of(std::uintptr_t address) const {
    std::size_t slot = home_of(address);
    while (slots_[slot].address != 0 && slots_[slot].address != address) slot = after(slot);
    return slot;
  }

  void grow() {
    std::vector<SmallBlock> old(2 * slots_.size());
    old.swap(slots_);
    for (const SmallBlock& block : old) {
      if (block.address != 0) slots_[slot_of(block.address)] = block;
    }
  }

  std::vector<SmallBlock> slots_ = std::vector<SmallBlock>(1024);
  std::size_t count_ = 0;
};

}  // namespace shardwright::profile
