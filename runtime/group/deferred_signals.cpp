#include "runtime/group/deferred_signals.h"

#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <mutex>

namespace shardwright {
namespace {

constexpr std::array kEndingSignals{SIGINT, SIGTERM};

std::mutex deferral_mutex;
std::atomic<int> deferrals = 0;
std::atomic<int> deferred_signal = 0;

void end_by_signal(int number) {
  std::signal(number, SIG_DFL);
  kill(getpid(), number);
}

void defer_signal(int number) {
  // There may be no deferral left if the program has saved this handler and put it back later.
  if (deferred_signal.exchange(number) != 0 || deferrals == 0) end_by_signal(number);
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

DeferredSignals::DeferredSignals() {
  [[maybe_unused]] static const int watched = pthread_atfork(
      [] { deferral_mutex.lock(); }, [] { deferral_mutex.unlock(); }, forget_deferrals);
  const std::lock_guard lock(deferral_mutex);
  ++deferrals;
  replace_handlers(SIG_DFL, defer_signal);
}

DeferredSignals::~DeferredSignals() {
  const std::lock_guard lock(deferral_mutex);
  if (deferrals == 0 || --deferrals > 0) return;
  replace_handlers(defer_signal, SIG_DFL);
  if (const int number = deferred_signal; number != 0) end_by_signal(number);
}

bool DeferredSignals::has_arrived() { return deferred_signal != 0; }

}  // namespace shardwright
