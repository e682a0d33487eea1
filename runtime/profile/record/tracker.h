#pragma once

#include <chrono>
#include <map>
#include <set>

#include "runtime/profile/record/small_blocks.h"
#include "runtime/profile/record/stacks.h"
#include "runtime/profile/record/timeline.h"

namespace shardwright::profile {

/// A number of bytes, counted in two ways.
struct Amount {
  std::int64_t allocated = 0;
  /// The same without those pages of large blocks that were never touched.
  std::int64_t touched = 0;

  bool operator==(const Amount&) const = default;
};

struct StepAmount {
  std::int64_t step = 0;
  Amount amount;
};

/// An allocation site: all that was allocated from one stack.
struct Site {
  /// The stack's number in the StackTable.
  std::uint32_t stack = 0;
  bool is_device = false;
  /// Whether its amounts are estimates from samples of objects.
  bool is_sampled = false;
  Amount now;
  Amount at_peak;
  /// Bytes that were never touched: the most of any freed block, or of all the live ones together.
  std::int64_t untouched = 0;
  /// `now` at the end of each kept step in which it changed.
  std::vector<StepAmount> history;

  // Copying every site at each new peak would be too slow. So peaks are numbered, and a site saves
  // `now` as `at_peak` only at its first change after one.
  std::uint64_t peak_number = 0;
  // Since the last kept step.
  bool has_changed = false;
};

struct StepEnd {
  std::int64_t step = 0;
  double seconds = 0;
  std::int64_t allocated = 0;
  std::optional<TorchCuda> torch_cuda;
};

/// What a Tracker has counted, for a report.
struct SiteTotals {
  std::vector<Site> sites;
  StackTable stacks;
  /// Of host memory. The two need not have been reached at the same moment.
  Amount peak;
  std::int64_t peak_device = 0;
  std::int64_t steps = 0;
  /// Only every `stride`-th step is kept. It doubles whenever too many are.
  std::int64_t stride = 1;
  std::vector<StepEnd> step_ends;
};

/// The live blocks of a scope, and their totals by stack. For one thread at a time.
class Tracker {
 public:
  /// From this size on, a block counts as touched only as far as its pages are resident.
  static constexpr std::int64_t kLarge = 1 << 20;

  /// What was known of a removed block. The size is 0 if the block was not tracked.
  struct Removed {
    std::int64_t size = 0;
    std::int64_t preexisting = 0;
  };

  Tracker();

  /// When realloc grows a block from before the scope, its first `preexisting` bytes do not count.
  void add(std::uintptr_t address, std::int64_t size, std::int64_t preexisting, const Stack& stack);
  /// Call these before the memory is given back, since they scan its pages.
  Removed remove(std::uintptr_t address);
  Removed remove_range(AddressRange range);

  /// Asks the kernel which pages of the large blocks have been touched.
  void scan_pages();
  /// Marks the end of a step.
  void step(double seconds, std::optional<TorchCuda> torch_cuda);
  std::int64_t peak() const { return host_.peak.touched; }
  /// Fills in the highest totals since the last call.
  void take_highs(Sample& sample);
  SiteTotals totals() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Block {
    std::int64_t size;
    std::int64_t preexisting;
    std::int64_t touched;
    std::uint32_t site;
  };
  // The total of all sites, on the host or on GPUs.
  struct Meter {
    Amount now;
    Amount peak;
    Amount since_sample;
    std::uint64_t peak_number = 0;
  };
  using Blocks = std::map<std::uintptr_t, Block>;

  std::uint32_t site_of(const Stack& stack, std::int64_t size);
  void change(std::uint32_t index, Amount by);
  void insert(std::uintptr_t address, Block block);
  Block erase(Blocks::iterator found);
  bool scan_block(std::uintptr_t address, Block& block);
  void scan_pages_if_affordable();
  void thin_history();

  StackTable stacks_;
  std::vector<Site> sites_;
  std::unordered_map<std::uint64_t, std::uint32_t> site_by_hash_;
  std::unordered_map<std::uint32_t, std::uint32_t> site_by_stack_;
  std::vector<std::uint32_t> changed_;
  std::vector<StepEnd> step_ends_;
  SmallBlocks small_;
  // Large blocks, and all that are not from the heap.
  Blocks blocks_;
  std::set<std::uintptr_t> partly_touched_;
  Meter host_;
  Meter device_;
  std::int64_t steps_ = 0;
  std::int64_t stride_ = 1;
  Clock::time_point start_ = Clock::now();
  Clock::duration scan_time_{};
};

}  // namespace shardwright::profile
