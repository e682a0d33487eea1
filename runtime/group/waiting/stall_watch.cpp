#include "runtime/group/waiting/stall_watch.h"

#include <fmt/format.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/group/transport/outcome.h"

namespace shardwright {

struct StallWatch::Watcher {
  explicit Watcher(StallWatch& watch)
      : thread([this, &watch](const std::stop_token& stop) { run(watch, stop); }) {}

  // It counts ticks and reads no clock, so the time for which a job is suspended does not count.
  void run(StallWatch& watch, const std::stop_token& stop) {
    constexpr std::chrono::milliseconds kTick(250);
    std::unique_lock lock(mutex);
    for (std::chrono::milliseconds idle{}; idle <= limit || phases.empty();) {
      stopped.wait_for(lock, stop, kTick, [] { return false; });
      if (stop.stop_requested()) return;
      idle = watch.has_beaten_.exchange(false) || phases.empty() ? idle.zero() : idle + kTick;
    }
    const std::string message = fmt::format(
        "shardwright: error: {} showed no progress for {:g} s while {}; ending the job\n",
        watch.who_, std::chrono::duration<double>(limit).count(), phases.back());
    std::fputs(message.c_str(), stderr);
    std::_Exit(kFatalStatus);
  }

  const pid_t process = getpid();
  std::mutex mutex;
  std::condition_variable_any stopped;
  std::vector<std::string_view> phases;
  std::chrono::milliseconds limit{};
  std::jthread thread;
};

StallWatch::StallWatch(std::string who) : who_(std::move(who)) {}

StallWatch::~StallWatch() { forget_inherited(); }

// A forked child has no such thread, and may have got its mutex locked.
void StallWatch::forget_inherited() {
  if (watcher_ && watcher_->process != getpid()) std::ignore = watcher_.release();
}

StallWatch::Watcher& StallWatch::watcher() {
  forget_inherited();
  if (!watcher_) watcher_ = std::make_unique<Watcher>(*this);
  return *watcher_;
}

StallWatch::Phase::Phase(StallWatch& watch, std::string_view name, std::chrono::milliseconds limit)
    : watch_(watch), watcher_(watch.watcher()) {
  const std::lock_guard lock(watcher_.mutex);
  watcher_.phases.push_back(name);
  watcher_.limit = limit;
  watch.beat();
}

StallWatch::Phase::~Phase() {
  const std::lock_guard lock(watcher_.mutex);
  watcher_.phases.pop_back();
  watch_.beat();
}

}  // namespace shardwright
