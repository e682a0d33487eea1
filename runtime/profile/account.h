#pragma once

#include <chrono>
#include <map>
#include <set>

#include "runtime/profile/small_blocks.h"
#include "runtime/profile/stacks.h"

namespace shardwright::profile {

struct Amount {
  std::int64_t allocated = 0;
  /// Less the pages of large blocks that nothing has touched.
  std::int64_t touched = 0;

  bool operator==(const Amount&) const = default;
};

struct StepAmount {
  std::int64_t step = 0;
  Amount amount;
};

/// All that was allocated from one stack.
struct Site {
  /// Its number in the StackTable.
  std::uint32_t stack = 0;
  bool is_device = false;
  Amount now;
  Amount at_peak;
  /// The most that one block, or all that are left at the end, never touched.
  std::int64_t untouched = 0;
  /// At the ends of those kept steps by which it had changed.
  std::vector<StepAmount> history;

  // `at_peak` is filled in at the first change after a peak, so that a new peak costs nothing.
  std::uint64_t peak_number = 0;
  bool has_changed = false;
};

/// An account at one moment.
struct Statement {
  std::vector<Site> sites;
  StackTable stacks;
  std::int64_t peak = 0;
  std::int64_t peak_allocated = 0;
  std::int64_t peak_device = 0;
  std::int64_t steps = 0;
  /// Every so many steps are kept.
  std::int64_t stride = 1;
};

/// The highest totals over a stretch of time.
struct Highs {
  Amount host;
  std::int64_t device = 0;
};

/// The live blocks of a scope, and their totals by stack. For one thread at a time.
class Account {
 public:
  /// From this size on, a block counts as touched only as far as its pages are resident.
  static constexpr std::int64_t kLarge = 1 << 20;

  /// What is known of a block that has been taken out.
  struct Removed {
    std::int64_t size = 0;
    std::int64_t inherited = 0;
  };

  Account();

  /// The first `inherited` bytes were allocated before the scope, and do not count.
  void add(std::uintptr_t address, std::int64_t size, std::int64_t inherited, const Stack& stack);
  /// These come before the memory is given back. They return a size of 0 if none was known.
  Removed remove(std::uintptr_t address);
  Removed remove_range(AddressRange range);

  /// Finds out which pages have been touched, unless that has used up its processor time.
  void look_at_pages();
  void look_at_all();
  void step();
  std::int64_t steps() const { return steps_; }
  std::int64_t stride() const { return stride_; }
  std::int64_t allocated() const { return host_.now.allocated; }
  std::int64_t peak() const { return host_.peak.touched; }
  /// Since the last call.
  Highs take_highs();
  Statement statement() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Block {
    std::int64_t size;
    std::int64_t inherited;
    std::int64_t touched;
    std::uint32_t site;
  };
  struct Meter {
    Amount now;
    Amount peak;
    Amount recent;
    std::uint64_t peak_number = 0;
  };
  using Blocks = std::map<std::uintptr_t, Block>;

  std::uint32_t site_of(const Stack& stack, std::int64_t size);
  void change(std::uint32_t index, Amount by);
  void insert(std::uintptr_t address, Block block);
  Block erase(Blocks::iterator found);
  bool look_at(std::uintptr_t address, Block& block);
  void thin_history();

  StackTable stacks_;
  std::vector<Site> sites_;
  std::unordered_map<std::uint64_t, std::uint32_t> site_by_hash_;
  std::unordered_map<std::uint32_t, std::uint32_t> site_by_stack_;
  std::vector<std::uint32_t> changed_;
  SmallBlocks small_;
  // Large blocks, and all that are not from the heap.
  Blocks blocks_;
  std::set<std::uintptr_t> partly_touched_;
  Meter host_;
  Meter device_;
  std::int64_t steps_ = 0;
  std::int64_t stride_ = 1;
  Clock::time_point start_ = Clock::now();
  Clock::duration looking_{};
};

}  // namespace shardwright::profile
