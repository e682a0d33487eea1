#include "runtime/profile/record/tracker.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <utility>

namespace shardwright::profile {
namespace {

// Beyond this many stacks, small blocks are counted in two catch-all sites. Large blocks get sites
// of their own up to twice as many.
constexpr std::size_t kMostSites = 1 << 17;
constexpr std::uint32_t kOtherHostSite = 0;
constexpr std::uint32_t kOtherDeviceSite = 1;
constexpr std::int64_t kMostKeptSteps = 512;

std::int64_t resident_bytes(AddressRange range) {
  const std::uintptr_t page = getpagesize();
  std::array<unsigned char, 4096> flags;
  std::int64_t bytes = 0;
  for (std::uintptr_t at = range.begin / page * page; at < range.end; at += flags.size() * page) {
    const std::size_t pages = std::min(flags.size(), (range.end - at + page - 1) / page);
    if (mincore(reinterpret_cast<void*>(at), pages * page, flags.data()) != 0) break;
    for (const unsigned char flag : std::span(flags).first(pages))
      bytes += static_cast<std::int64_t>((flag & 1) * page);
  }
  return bytes;
}

// This thread's processor time, which stands still while another process has the core.
std::chrono::nanoseconds thread_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

void raise_to(Amount& high, Amount now) {
  high = {std::max(high.allocated, now.allocated), std::max(high.touched, now.touched)};
}

}  // namespace

Tracker::Tracker() : sites_(2) { sites_[kOtherDeviceSite].is_device = true; }

std::uint32_t Tracker::site_of(const Stack& stack, std::int64_t size) {
  if (const auto found = site_by_hash_.find(stack.hash()); found != site_by_hash_.end())
    return found->second;
  const bool is_device = stack.memory() == Memory::device;
  if (site_by_hash_.size() >= kMostSites * (size >= kLarge ? 2 : 1))
    return is_device ? kOtherDeviceSite : kOtherHostSite;
  // Several hashes may mean one stack: a call's offset changes when Python specialises it.
  const auto [found, is_new] = site_by_stack_.try_emplace(stacks_.keep(stack), sites_.size());
  if (is_new) sites_.push_back({found->first, is_device, stack.memory() == Memory::objects});
  return site_by_hash_[stack.hash()] = found->second;
}

void Tracker::change(std::uint32_t index, Amount by) {
  Site& site = sites_[index];
  Meter& meter = site.is_device ? device_ : host_;
  if (std::exchange(site.peak_number, meter.peak_number) != meter.peak_number)
    site.at_peak = site.now;
  for (Amount* amount : {&site.now, &meter.now})
    *amount = {amount->allocated + by.allocated, amount->touched + by.touched};
  if (meter.now.touched > meter.peak.touched) ++meter.peak_number;
  raise_to(meter.peak, meter.now);
  raise_to(meter.since_sample, meter.now);
  if (!std::exchange(site.has_changed, true)) changed_.push_back(index);
}

void Tracker::add(std::uintptr_t address, std::int64_t size, std::int64_t preexisting,
                  const Stack& stack) {
  if (size <= preexisting) return;
  // A block that is still tracked at this address was freed where no hook saw it.
  remove(address);
  const std::uint32_t site = site_of(stack, size);
  const std::int64_t counted = size - preexisting;
  const bool is_heap = stack.memory() == Memory::heap ||
                       stack.memory() == Memory::own_small_block ||
                       stack.memory() == Memory::objects;
  if (is_heap && size < kLarge) {
    small_.insert(
        {address, static_cast<std::uint32_t>(size), static_cast<std::uint32_t>(preexisting), site});
    return change(site, {counted, counted});
  }
  const bool is_backed = stack.memory() == Memory::pinned || stack.memory() == Memory::device;
  insert(address, {size, preexisting, is_backed || size < kLarge ? counted : 0, site});
}

void Tracker::insert(std::uintptr_t address, Block block) {
  blocks_.emplace(address, block);
  if (block.touched < block.size - block.preexisting) partly_touched_.insert(address);
  change(block.site, {block.size - block.preexisting, block.touched});
}

Tracker::Block Tracker::erase(Blocks::iterator found) {
  // The touched total is at a high just before a free, so this is the moment to measure it.
  if (partly_touched_.erase(found->first) > 0) scan_block(found->first, found->second);
  scan_pages_if_affordable();
  const Block block = found->second;
  blocks_.erase(found);
  const std::int64_t counted = block.size - block.preexisting;
  sites_[block.site].untouched = std::max(sites_[block.site].untouched, counted - block.touched);
  change(block.site, {-counted, -block.touched});
  return block;
}

Tracker::Removed Tracker::remove(std::uintptr_t address) {
  if (const auto block = small_.take(address)) {
    const std::int64_t counted = block->size - block->preexisting;
    change(block->site, {-counted, -counted});
    return {block->size, block->preexisting};
  }
  const auto found = blocks_.find(address);
  if (found == blocks_.end()) return {};
  const Block block = erase(found);
  return {block.size, block.preexisting};
}

// munmap may cut a block at either end or in the middle. What is left of it stays tracked.
Tracker::Removed Tracker::remove_range(AddressRange range) {
  Removed removed;
  for (;;) {
    auto found = blocks_.lower_bound(range.end);
    if (found == blocks_.begin()) break;
    --found;
    const AddressRange whole{found->first + found->second.preexisting,
                             found->first + found->second.size};
    if (whole.end <= range.begin || whole.begin >= range.end) break;
    const Block block = erase(found);
    removed.size += block.size;
    removed.preexisting += block.preexisting;
    for (const AddressRange rest :
         {AddressRange{whole.begin, range.begin}, {range.end, whole.end}}) {
      if (rest.begin >= rest.end) continue;
      const auto size = static_cast<std::int64_t>(rest.end - rest.begin);
      insert(rest.begin, {size, 0, std::min(size, resident_bytes(rest)), block.site});
    }
  }
  return removed;
}

// Returns whether all of the block has been touched.
bool Tracker::scan_block(std::uintptr_t address, Block& block) {
  const std::int64_t counted = block.size - block.preexisting;
  const std::int64_t touched =
      std::min(counted, resident_bytes({address + block.preexisting, address + block.size}));
  if (touched > block.touched)
    change(block.site, {0, touched - std::exchange(block.touched, touched)});
  return block.touched == counted;
}

void Tracker::scan_pages() {
  std::erase_if(partly_touched_, [this](std::uintptr_t address) {
    return scan_block(address, blocks_.at(address));
  });
}

// Scans may take 20 ms of processor time, plus 2% of the time since the start.
void Tracker::scan_pages_if_affordable() {
  constexpr std::chrono::milliseconds kAllowance(20);
  constexpr int kShareOfTime = 50;
  if (partly_touched_.empty()) return;
  if (scan_time_ > kAllowance + (Clock::now() - start_) / kShareOfTime) return;
  const std::chrono::nanoseconds before = thread_time();
  scan_pages();
  scan_time_ += thread_time() - before;
}

void Tracker::step(double seconds, std::optional<TorchCuda> torch_cuda) {
  if (++steps_ % stride_ != 0) return;
  scan_pages_if_affordable();
  for (const std::uint32_t index : changed_) {
    Site& site = sites_[index];
    site.has_changed = false;
    if (site.now != (site.history.empty() ? Amount() : site.history.back().amount))
      site.history.push_back({steps_, site.now});
  }
  changed_.clear();
  step_ends_.push_back({steps_, seconds, host_.now.allocated, torch_cuda});
  if (steps_ == kMostKeptSteps * stride_) thin_history();
}

// Drops every other kept step. A site's change in a dropped step moves to the next kept one.
void Tracker::thin_history() {
  stride_ *= 2;
  std::erase_if(step_ends_, [&](const StepEnd& end) { return end.step % stride_ != 0; });
  for (Site& site : sites_) {
    std::vector<StepAmount> kept;
    for (StepAmount entry : site.history) {
      entry.step += entry.step % stride_;
      if (!kept.empty() && kept.back().step == entry.step) kept.pop_back();
      kept.push_back(entry);
    }
    site.history = std::move(kept);
  }
}

void Tracker::take_highs(Sample& sample) {
  scan_pages_if_affordable();
  sample.allocated = host_.since_sample.allocated;
  sample.touched = std::exchange(host_.since_sample, host_.now).touched;
  sample.device = std::exchange(device_.since_sample, device_.now).allocated;
}

SiteTotals Tracker::totals() const {
  SiteTotals totals{{}, stacks_, host_.peak, device_.peak.allocated, steps_, stride_, step_ends_};
  for (const Site& site : sites_) {
    const bool is_current = site.peak_number == (site.is_device ? device_ : host_).peak_number;
    const Amount at_peak = is_current ? site.at_peak : site.now;
    const std::int64_t untouched = std::max(site.untouched, site.now.allocated - site.now.touched);
    if (at_peak.allocated == 0 && untouched == 0 && site.history.empty()) continue;
    Site& copy = totals.sites.emplace_back(site);
    copy.at_peak = at_peak;
    copy.untouched = untouched;
  }
  return totals;
}

}  // namespace shardwright::profile
