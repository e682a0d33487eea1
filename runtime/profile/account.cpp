#include "runtime/profile/account.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <utility>

namespace shardwright::profile {
namespace {

// Further stacks share the first two sites. Large blocks have as many again to themselves.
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

// Unlike a clock, it stands still while another process has the core.
std::chrono::nanoseconds thread_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

void add_to(Amount& amount, Amount by) {
  amount.allocated += by.allocated;
  amount.touched += by.touched;
}

void raise_to(Amount& high, Amount now) {
  high = {std::max(high.allocated, now.allocated), std::max(high.touched, now.touched)};
}

}  // namespace

Account::Account() : sites_(2) { sites_[kOtherDeviceSite].is_device = true; }

std::uint32_t Account::site_of(const Stack& stack, std::int64_t size) {
  if (const auto found = site_by_hash_.find(stack.hash()); found != site_by_hash_.end())
    return found->second;
  const bool is_device = stack.memory() == Memory::device;
  if (site_by_hash_.size() >= kMostSites * (size >= kLarge ? 2 : 1))
    return is_device ? kOtherDeviceSite : kOtherHostSite;
  // A call's offset changes as Python specialises it, and its site must stay the same.
  const auto [found, is_new] = site_by_stack_.try_emplace(stacks_.keep(stack), sites_.size());
  if (is_new) sites_.push_back({found->first, is_device});
  return site_by_hash_[stack.hash()] = found->second;
}

void Account::change(std::uint32_t index, Amount by) {
  Site& site = sites_[index];
  Meter& meter = site.is_device ? device_ : host_;
  if (std::exchange(site.peak_number, meter.peak_number) != meter.peak_number)
    site.at_peak = site.now;
  add_to(site.now, by);
  add_to(meter.now, by);
  if (meter.now.touched > meter.peak.touched) ++meter.peak_number;
  raise_to(meter.peak, meter.now);
  raise_to(meter.recent, meter.now);
  if (!std::exchange(site.has_changed, true)) changed_.push_back(index);
}

void Account::add(std::uintptr_t address, std::int64_t size, std::int64_t inherited,
                  const Stack& stack) {
  if (size <= inherited) return;
  // What is still known at this address was freed unseen.
  remove(address);
  const std::uint32_t site = site_of(stack, size);
  const std::int64_t counted = size - inherited;
  const bool is_heap = stack.memory() == Memory::heap || stack.memory() == Memory::own_small_block;
  if (is_heap && size < kLarge) {
    small_.insert(
        {address, static_cast<std::uint32_t>(size), static_cast<std::uint32_t>(inherited), site});
    return change(site, {counted, counted});
  }
  const bool is_backed = stack.memory() == Memory::pinned || stack.memory() == Memory::device;
  insert(address, {size, inherited, is_backed || size < kLarge ? counted : 0, site});
}

void Account::insert(std::uintptr_t address, Block block) {
  blocks_.emplace(address, block);
  if (block.touched < block.size - block.inherited) partly_touched_.insert(address);
  change(block.site, {block.size - block.inherited, block.touched});
}

Account::Block Account::erase(Blocks::iterator found) {
  // The total is at a high just before a block goes.
  if (partly_touched_.erase(found->first) > 0) look_at(found->first, found->second);
  look_at_pages();
  const Block block = found->second;
  blocks_.erase(found);
  const std::int64_t counted = block.size - block.inherited;
  sites_[block.site].untouched = std::max(sites_[block.site].untouched, counted - block.touched);
  change(block.site, {-counted, -block.touched});
  return block;
}

Account::Removed Account::remove(std::uintptr_t address) {
  if (const auto block = small_.take(address)) {
    const std::int64_t counted = block->size - block->inherited;
    change(block->site, {-counted, -counted});
    return {block->size, block->inherited};
  }
  const auto found = blocks_.find(address);
  if (found == blocks_.end()) return {};
  const Block block = erase(found);
  return {block.size, block.inherited};
}

Account::Removed Account::remove_range(AddressRange range) {
  Removed removed;
  for (;;) {
    auto found = blocks_.lower_bound(range.end);
    if (found == blocks_.begin()) break;
    --found;
    const AddressRange whole{found->first + found->second.inherited,
                             found->first + found->second.size};
    if (whole.end <= range.begin || whole.begin >= range.end) break;
    const Block block = erase(found);
    removed.size += block.size;
    removed.inherited += block.inherited;
    for (const AddressRange rest :
         {AddressRange{whole.begin, range.begin}, {range.end, whole.end}}) {
      if (rest.begin >= rest.end) continue;
      const auto size = static_cast<std::int64_t>(rest.end - rest.begin);
      insert(rest.begin, {size, 0, std::min(size, resident_bytes(rest)), block.site});
    }
  }
  return removed;
}

// Says whether all of the block has been touched.
bool Account::look_at(std::uintptr_t address, Block& block) {
  const std::int64_t counted = block.size - block.inherited;
  const std::int64_t touched =
      std::min(counted, resident_bytes({address + block.inherited, address + block.size}));
  if (touched > block.touched)
    change(block.site, {0, touched - std::exchange(block.touched, touched)});
  return block.touched == counted;
}

void Account::look_at_all() {
  std::erase_if(partly_touched_,
                [this](std::uintptr_t address) { return look_at(address, blocks_.at(address)); });
}

void Account::look_at_pages() {
  constexpr std::chrono::milliseconds kAllowance(20);
  constexpr int kShareOfTime = 50;
  if (partly_touched_.empty()) return;
  if (looking_ > kAllowance + (Clock::now() - start_) / kShareOfTime) return;
  const std::chrono::nanoseconds before = thread_time();
  look_at_all();
  looking_ += thread_time() - before;
}

void Account::step() {
  if (++steps_ % stride_ != 0) return;
  look_at_pages();
  for (const std::uint32_t index : changed_) {
    Site& site = sites_[index];
    site.has_changed = false;
    if (site.now != (site.history.empty() ? Amount() : site.history.back().amount))
      site.history.push_back({steps_, site.now});
  }
  changed_.clear();
  if (steps_ == kMostKeptSteps * stride_) thin_history();
}

void Account::thin_history() {
  stride_ *= 2;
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

Highs Account::take_highs() {
  return {std::exchange(host_.recent, host_.now),
          std::exchange(device_.recent, device_.now).allocated};
}

Statement Account::statement() const {
  Statement statement{
      {},     stacks_, host_.peak.touched, host_.peak.allocated, device_.peak.allocated,
      steps_, stride_};
  for (const Site& site : sites_) {
    const bool is_current = site.peak_number == (site.is_device ? device_ : host_).peak_number;
    const Amount at_peak = is_current ? site.at_peak : site.now;
    const std::int64_t untouched = std::max(site.untouched, site.now.allocated - site.now.touched);
    if (at_peak.allocated == 0 && untouched == 0 && site.history.empty()) continue;
    Site& copy = statement.sites.emplace_back(site);
    copy.at_peak = at_peak;
    copy.untouched = untouched;
  }
  return statement;
}

}  // namespace shardwright::profile
