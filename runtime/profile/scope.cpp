// The memory profiler, which is built as a module of its own, libshardwright_profile.so. It may use
// all of the library. The library knows it only through runtime/plugin/profiler.h, and labels its
// own allocations through shard/labels.h.
//
// record/ hooks the allocator and keeps totals by stack while a scope is open; start at hooks.h.
// report/ turns what was recorded into a verdict and files; start at report.h. This file joins the
// two, and samples the kernel's counts on a thread of its own.

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <thread>

#include "runtime/profile/record/hooks.h"
#include "runtime/profile/report/report_folder.h"
#include "shard/fail.h"
#include "shard/show.h"

namespace shardwright::profile {
namespace {

void require_room_below(std::int64_t limit) {
  if (limit < 0) fail<UsageError>("the limit of a memory profile cannot be negative");
  if (limit == 0) return;
  if (const std::int64_t held = own_memory().resident + children_memory(); held >= limit) {
    fail<UsageError>(
        "the memory profile's limit is {}, but the process and its children hold {} already; the "
        "limit is on all of their memory, not on the scope's alone",
        format_bytes(limit), format_bytes(held));
  }
}

class OpenScope final : public Scope {
 public:
  OpenScope(const std::string& folder, const ScopeOptions& options)
      : recording_{options}, folder_(folder, options.place) {
    require_room_below(options.limit);
    hooks_.emplace(options.interpreter);
    folder_.prepare();
    recording_.before = own_memory();
    start_ = std::chrono::steady_clock::now();
    sampler_ = std::jthread([this](const std::stop_token& stop) { sample_until(stop); });
  }

  bool is_in_forked_child() const { return process_ != getpid(); }

  void step(std::optional<TorchCuda> torch_cuda) override {
    if (is_in_forked_child()) return;
    if (!hooks_) fail<UsageError>("step() was called after the memory profile had finished");
    const Untracked untracked;
    hooks_->catch_up();
    const std::lock_guard lock(mutex_);
    hooks_->with_tracker([&](Tracker& tracker) { tracker.step(seconds(), torch_cuda); });
  }

  void set_paused(bool is_paused) override {
    if (hooks_ && !is_in_forked_child()) hooks_->set_paused(is_paused);
  }

  ObjectAllocator watch(const ObjectAllocator& inner) override {
    const Untracked untracked;
    return hooked_object_allocator(inner);
  }

  std::optional<MemoryUse> finish(Ending ending) override {
    if (is_in_forked_child()) return {};
    if (!hooks_) return use_;
    const Untracked untracked;
    sampler_ = {};
    children_ = children_memory();
    // The hooks still run while the pages are scanned, or a block could be freed unseen meanwhile.
    complete_recording();
    hooks_->stop();
    // The hooks go only after the stacks are named, since they keep the libraries loaded.
    const RankReport report = rank_report(recording_, folder_.place(), ending);
    hooks_.reset();
    use_ = report.use;
    folder_.publish(report.json);
    return use_;
  }

 private:
  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

  void sample_until(const std::stop_token& stop) try {
    constexpr std::chrono::milliseconds kInterval(10);
    const Untracked untracked;
    std::condition_variable_any stopped;
    std::unique_lock lock(mutex_);
    for (double children_due = 0;;) {
      stopped.wait_for(lock, stop, kInterval, [] { return false; });
      if (stop.stop_requested()) return;
      lock.unlock();
      hooks_->catch_up();
      // Measuring child processes is slow, so it gets at most a twentieth of the time.
      if (const double began = seconds(); began >= children_due) {
        children_ = children_memory();
        children_due = began + std::max(0.05, 20 * (seconds() - began));
      }
      lock.lock();
      const std::int64_t held = take_sample() + children_;
      const std::int64_t limit = recording_.options.limit;
      if (limit > 0 && held > limit && !recording_.limit_crossed_at) report_limit();
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "shardwright: warning: memory is no longer sampled: %s\n", error.what());
  }

  // Returns the resident memory of the whole process.
  std::int64_t take_sample() {
    const ProcessMemory now = own_memory();
    const std::int64_t resident = std::max(now.resident, hooks_->take_resident_high());
    Sample sample{
        .seconds = seconds(),
        .resident = std::max<std::int64_t>(resident - recording_.before.resident, 0),
        .file_mapped = std::max<std::int64_t>(now.file_mapped - recording_.before.file_mapped, 0),
        .children = children_};
    hooks_->with_tracker([&](Tracker& tracker) { tracker.take_highs(sample); });
    recording_.timeline.add(sample);
    return resident;
  }

  void complete_recording() {
    hooks_->with_tracker([](Tracker& tracker) { tracker.scan_pages(); });
    take_sample();
    hooks_->with_tracker([&](Tracker& tracker) { recording_.totals = tracker.totals(); });
  }

  void report_limit() {
    recording_.limit_crossed_at = seconds();
    // Otherwise the program could take the rest of the memory before the report is out.
    hooks_->block_allocations(true);
    try {
      complete_recording();
      folder_.publish(rank_report(recording_, folder_.place(), Ending::limit).json);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "shardwright: warning: no memory profile: %s\n", error.what());
    }
    recording_.totals = {};
    hooks_->block_allocations(false);
  }

  const int process_ = getpid();
  // The sampler holds it while it works, so step() waits for the report of a crossed limit.
  std::mutex mutex_;
  // These two are the sampler's until finish() has stopped it.
  Recording recording_;
  std::int64_t children_ = 0;

  ReportFolder folder_;
  MemoryUse use_;
  // Empty once the scope has finished.
  std::optional<Hooks> hooks_;
  std::chrono::steady_clock::time_point start_;
  std::jthread sampler_;
};

}  // namespace

void shardwright_open_scope(const std::string& folder, const ScopeOptions& options,
                            std::shared_ptr<Scope>& scope) {
  const Untracked untracked;
  // A forked child leaks its copy: it has no sampler to join, and the locks may be held.
  scope.reset(new OpenScope(folder, options), [](OpenScope* open) {
    if (!open->is_in_forked_child()) delete open;
  });
}

}  // namespace shardwright::profile
