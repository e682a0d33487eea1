#include "runtime/engine/local/fresh_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <fstream>
#include <string>
#include <utility>

#include "shard/huge_pages.h"

namespace shardwright {
namespace {

// MADV_POPULATE_WRITE, which Linux has from 5.14 on, and which older headers lack.
constexpr int kPopulateWrite = 23;
// MADV_COLLAPSE, from Linux 6.1 on.
constexpr int kCollapse = 25;
// A collapse may wait for other cores, or for memory to be compacted. Small pages are then quicker.
constexpr std::chrono::milliseconds kSlowCollapse{2};
constexpr int kMostSlowCollapses = 8;
// Below this, asking about the pages would cost as much as it saves.
constexpr std::uintptr_t kLeastRun = 64 << 10;
// Advice splits a mapping in three, and by default a process may have 65,530 mappings.
constexpr int kMostAdvisedRuns = 8192;

std::uintptr_t page_size() { return sysconf(_SC_PAGESIZE); }

void* at_address(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// How many of the pages the kernel has handed over. There are at most those of a huge page.
std::ptrdiff_t count_resident(std::uintptr_t begin, std::uintptr_t end) {
  std::array<unsigned char, kHugePage / 4096> flags{};
  if (mincore(at_address(begin), end - begin, flags.data()) != 0) return 0;
  return std::count_if(flags.begin(), flags.begin() + (end - begin) / page_size(),
                       [](unsigned char page) { return (page & 1) != 0; });
}

// Samples its last pages. An allocator's own headers have touched some, even in new memory.
bool is_fresh(std::uintptr_t begin, std::uintptr_t end) {
  begin = end - std::min(end - begin, 16 * page_size());
  return std::cmp_less(count_resident(begin, end), (end - begin) / page_size());
}

// Unlike advice, a collapse would override the administrator's choice.
bool allows_huge_pages() {
  static const bool allows = [] {
    std::string setting;
    std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), setting);
    return !setting.empty() && setting.find("[never]") == setting.npos;
  }();
  return allows;
}

}  // namespace

void FreshPages::add(const Tensor& target) {
  if (!target.device().is_host() || !target.is_contiguous()) return;
  const auto begin = reinterpret_cast<std::uintptr_t>(target.data());
  if (const std::int64_t size = target.nbytes(); size > 0)
    targets_.push_back({begin, begin + size});
}

// An allocator lays tensors one after another. Whole huge pages fit into such a run, though perhaps
// into none of its tensors.
void FreshPages::survey(std::size_t threads) {
  // A collapse holds up the process's other threads, which would share the faults if they were
  // many.
  may_collapse_ = threads <= 2;
  if (targets_.empty()) return;
  blocks_.clear();
  std::ranges::sort(targets_, {}, &Addresses::begin);
  const std::uintptr_t page = page_size();
  Addresses run;
  for (const Addresses& target : std::exchange(targets_, {})) {
    const std::uintptr_t begin = target.begin / page * page;
    if (begin > run.end) survey(std::exchange(run, {begin, begin}));
    run.end = std::max(run.end, (target.end + page - 1) / page * page);
  }
  survey(run);
  is_taken_ = std::vector<std::atomic<bool>>(blocks_.size());
}

void FreshPages::survey(Addresses run) {
  if (run.end - run.begin < kLeastRun) return;
  const std::size_t known = blocks_.size();
  for (std::uintptr_t begin = run.begin, end = 0; begin < run.end; begin = end) {
    end = std::min<std::uintptr_t>((begin / kHugePage + 1) * kHugePage, run.end);
    if (is_fresh(begin, end)) blocks_.push_back({begin, end});
  }
  if (blocks_.size() == known || advised_runs_ == kMostAdvisedRuns) return;
  const std::uintptr_t first = blocks_[known].begin;
  if (advise_huge_pages(at_address(first), blocks_.back().end - first)) ++advised_runs_;
}

bool FreshPages::starts_in_fresh_page(const Piece& piece) const {
  const auto begin = reinterpret_cast<std::uintptr_t>(piece.target);
  const auto block = std::ranges::upper_bound(blocks_, begin, {}, &Addresses::end);
  return piece.target_device.is_host() && block != blocks_.end() && block->begin <= begin;
}

void FreshPages::fault_in(const Piece& piece) {
  if (blocks_.empty() || !piece.target_device.is_host()) return;
  const auto begin = reinterpret_cast<std::uintptr_t>(piece.target);
  std::uintptr_t last = begin;
  for (const Axis& axis : piece.axes) last += (axis.extent - 1) * axis.target_stride;
  for (auto block = std::ranges::upper_bound(blocks_, begin, {}, &Addresses::end);
       block != blocks_.end() && block->begin <= last; ++block) {
    if (!is_taken_[block - blocks_.begin()].exchange(true, std::memory_order_relaxed))
      fault_in(*block);
  }
}

// Where an allocator's header has touched a small page, only a collapse makes a huge one. That is
// so between any two tensors, and so everywhere among small ones.
void FreshPages::fault_in(Addresses block) {
  if (block.end - block.begin == kHugePage && may_collapse_ &&
      slow_collapses_ < kMostSlowCollapses && allows_huge_pages() &&
      count_resident(block.begin, block.end) > 0) {
    const auto start = std::chrono::steady_clock::now();
    madvise(at_address(block.begin), kHugePage, kCollapse);
    if (std::chrono::steady_clock::now() - start > kSlowCollapse) {
      ++slow_collapses_;
    } else {
      slow_collapses_ = 0;
    }
  }
  madvise(at_address(block.begin), block.end - block.begin, kPopulateWrite);
}

}  // namespace shardwright
