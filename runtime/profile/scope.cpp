#include "runtime/profile/scope.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "runtime/profile/rank_report.h"
#include "shard/fail.h"
#include "shard/show.h"

namespace shardwright::profile {
namespace {

constexpr std::chrono::milliseconds kSampleInterval(10);
constexpr std::size_t kMostSamples = 1024;

void join_samples(Sample& earlier, const Sample& later) {
  const auto raise = [](std::int64_t& high, std::int64_t other) { high = std::max(high, other); };
  earlier.seconds = later.seconds;
  raise(earlier.highs.host.allocated, later.highs.host.allocated);
  raise(earlier.highs.host.touched, later.highs.host.touched);
  raise(earlier.highs.device, later.highs.device);
  raise(earlier.process.resident, later.process.resident);
  raise(earlier.process.file_mapped, later.process.file_mapped);
  raise(earlier.children, later.children);
}

void halve(std::vector<Sample>& samples) {
  for (std::size_t i = 0; i < samples.size() / 2; ++i) {
    samples[i] = samples[2 * i];
    join_samples(samples[i], samples[2 * i + 1]);
  }
  samples.resize(samples.size() / 2);
}

void require_room_below(std::int64_t limit) {
  if (limit < 0) fail<UsageError>("the limit of a memory profile cannot be negative");
  if (limit == 0) return;
  if (const std::int64_t held = own_memory().resident + children_memory(); held >= limit) {
    fail<UsageError>(
        "the memory profile's limit is {}, but the process holds {} already; the limit is on all "
        "of its memory, not on the scope's alone",
        format_bytes(limit), format_bytes(held));
  }
}

}  // namespace

Scope::Scope(const std::string& folder, ScopeOptions options)
    : process_(getpid()),
      recording_{.seat = options.seat.value_or(seat_from_launcher()),
                 .limit = options.limit,
                 .library_folders = std::move(options.library_folders)},
      folder_(folder, recording_.seat) {
  const Unobserved unobserved;
  require_room_below(options.limit);
  hooks_.emplace(options.interpreter);
  folder_.prepare();
  recording_.before = own_memory();
  recording_.samples.emplace_back();
  start_ = std::chrono::steady_clock::now();
  watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

bool Scope::is_inherited() const { return process_ != getpid(); }

double Scope::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

void Scope::watch(const std::stop_token& stop) try {
  const Unobserved unobserved;
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex_);
  for (double children_due = 0;;) {
    stopped.wait_for(lock, stop, kSampleInterval, [] { return false; });
    if (stop.stop_requested()) return;
    lock.unlock();
    hooks_->catch_up();
    std::optional<std::int64_t> children;
    if (const double began = seconds(); began >= children_due) {
      children = children_memory();
      children_due = began + std::max(0.05, 20 * (seconds() - began));
    }
    lock.lock();
    children_ = children.value_or(children_);
    const std::int64_t held = take_sample().resident + children_;
    if (recording_.limit > 0 && held > recording_.limit && !recording_.limit_crossed_at)
      report_limit();
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "shardwright: warning: memory is no longer sampled: %s\n", error.what());
}

// Returns the levels of the whole process.
ProcessMemory Scope::take_sample() {
  ProcessMemory now = own_memory();
  now.resident = std::max(now.resident, hooks_->take_resident_high());
  Sample sample{
      .seconds = seconds(),
      .process = {std::max<std::int64_t>(now.resident - recording_.before.resident, 0),
                  std::max<std::int64_t>(now.file_mapped - recording_.before.file_mapped, 0)},
      .children = children_};
  hooks_->with_account([&](Account& account) {
    account.look_at_pages();
    sample.highs = account.take_highs();
  });
  std::vector<Sample>& samples = recording_.samples;
  if (samples_taken_++ % samples_in_one_ != 0) {
    join_samples(samples.back(), sample);
    return now;
  }
  if (samples.size() == kMostSamples) {
    halve(samples);
    samples_in_one_ *= 2;
  }
  samples.push_back(sample);
  return now;
}

Recording Scope::recording_so_far(Ending ending) {
  hooks_->with_account([](Account& account) { account.look_at_all(); });
  take_sample();
  Recording recording = recording_;
  hooks_->with_account([&](Account& account) { recording.statement = account.statement(); });
  recording.ending = ending;
  return recording;
}

void Scope::report_limit() {
  recording_.limit_crossed_at = seconds();
  // Or the program could take the rest of the memory before the report is out.
  hooks_->set_held(true);
  try {
    folder_.publish(rank_report(recording_so_far(Ending::limit)));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "shardwright: warning: no memory profile: %s\n", error.what());
  }
  hooks_->set_held(false);
}

void Scope::step(std::optional<TorchCuda> torch_cuda) {
  if (!hooks_) fail<UsageError>("step() was called after the memory profile had finished");
  const Unobserved unobserved;
  hooks_->catch_up();
  const std::lock_guard lock(mutex_);
  std::vector<StepEnd>& ends = recording_.step_ends;
  hooks_->with_account([&](Account& account) {
    const std::int64_t stride = account.stride();
    account.step();
    if (account.steps() % stride != 0) return;
    ends.push_back({account.steps(), seconds(), account.allocated(), torch_cuda});
    if (account.stride() != stride)
      std::erase_if(ends, [&](const StepEnd& end) { return end.step % account.stride() != 0; });
  });
}

void Scope::set_paused(bool is_paused) {
  if (hooks_) hooks_->set_paused(is_paused);
}

MemoryUse Scope::finish(Ending ending) {
  if (!hooks_) return use_;
  const Unobserved unobserved;
  watcher_ = {};
  children_ = children_memory();
  // Before the hooks stop, or blocks could go unseen while their pages are looked at.
  const Recording recording = recording_so_far(ending);
  hooks_->stop();
  // Before they go, since they keep loaded the libraries that the stacks lie in.
  const RankReport report = rank_report(recording);
  hooks_.reset();
  use_ = report.use;
  folder_.publish(report);
  return use_;
}

}  // namespace shardwright::profile
