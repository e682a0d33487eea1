#include "runtime/group/waiting/deferred_signals.h"

#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <ctime>
#include <mutex>

namespace shardwright {
namespace {

constexpr std::array kEndingSignals{SIGINT, SIGTERM, SIGHUP};

std::mutex deferral_mutex;
std::atomic<int> deferrals = 0;
std::atomic<int> deferred_signal = 0;
std::atomic<std::int64_t> deferred_since_ms = 0;
thread_local int stoppable_deferrals = 0;
thread_local bool is_unstoppable = false;

void end_by_signal(int number) {
  std::signal(number, SIG_DFL);
  kill(getpid(), number);
}

void defer_signal(int number) {
  // Launchers repeat their signal, but a SIGINT that comes later than this is a person's wish.
  constexpr std::int64_t kRepeatedWithinMs = 500;
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  const std::int64_t now_ms = now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
  if (deferred_signal == 0) deferred_since_ms = now_ms;
  deferred_signal = number;
  const bool insists = number == SIGINT && now_ms - deferred_since_ms > kRepeatedWithinMs;
  // There may be no deferral left if the program has saved this handler and put it back later.
  if (insists || deferrals == 0) end_by_signal(number);
}

void replace_handlers(void (*expected)(int), void (*replacement)(int)) {
  for (const int number : kEndingSignals) {
    struct sigaction action {};
    sigaction(number, nullptr, &action);
    if (action.sa_handler != expected) continue;
    action = {};
    action.sa_handler = replacement;
    action.sa_flags = SA_RESTART;
    sigaction(number, &action, nullptr);
  }
}

// A forked child has none of the work for which its parent defers signals.
void forget_deferrals() {
  deferrals = 0;
  deferred_signal = 0;
  replace_handlers(defer_signal, SIG_DFL);
  deferral_mutex.unlock();
}

}  // namespace

DeferredSignals::DeferredSignals(Work work) : work_(work) {
  if (work_ == Work::stops) ++stoppable_deferrals;
  [[maybe_unused]] static const int watched = pthread_atfork(
      [] { deferral_mutex.lock(); }, [] { deferral_mutex.unlock(); }, forget_deferrals);
  const std::lock_guard lock(deferral_mutex);
  ++deferrals;
  replace_handlers(SIG_DFL, defer_signal);
}

DeferredSignals::~DeferredSignals() {
  if (work_ == Work::stops) --stoppable_deferrals;
  const std::lock_guard lock(deferral_mutex);
  if (deferrals == 0 || --deferrals > 0) return;
  replace_handlers(defer_signal, SIG_DFL);
  if (const int number = deferred_signal.exchange(0); number != 0) end_by_signal(number);
}

bool DeferredSignals::has_arrived() { return deferred_signal != 0; }

bool DeferredSignals::stops_this_thread() {
  return has_arrived() && stoppable_deferrals > 0 && !is_unstoppable;
}

void DeferredSignals::never_stop_this_thread() { is_unstoppable = true; }

}  // namespace shardwright
