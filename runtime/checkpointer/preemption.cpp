#include <shardwright/preemption.h>

#include <pthread.h>

#include <array>
#include <atomic>
#include <csignal>

#include "runtime/group/communicator.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::array kSignals{SIGUSR1, SIGTERM};

std::atomic<bool> is_catching = false;
std::atomic<bool> was_signalled = false;
std::array<struct sigaction, kSignals.size()> old_actions;

}  // namespace

Preemption::Preemption() {
  if (is_catching.exchange(true)) fail<UsageError>("there is a Preemption already");
  // A forked worker must still end when its parent tells it to.
  [[maybe_unused]] static const int watched = pthread_atfork(nullptr, nullptr, [] {
    if (!is_catching.exchange(false)) return;
    for (std::size_t i = 0; i < kSignals.size(); ++i)
      sigaction(kSignals[i], &old_actions[i], nullptr);
  });
  was_signalled = false;
  struct sigaction action {};
  action.sa_handler = [](int) { was_signalled = true; };
  action.sa_flags = SA_RESTART;
  for (std::size_t i = 0; i < kSignals.size(); ++i)
    sigaction(kSignals[i], &action, &old_actions[i]);
}

Preemption::~Preemption() {
  // A launcher may repeat its signal, which must not end a rank that is leaving in good order.
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    if (!was_signalled || old_actions[i].sa_handler != SIG_DFL)
      sigaction(kSignals[i], &old_actions[i], nullptr);
  }
  is_catching = false;
}

bool Preemption::requested(const Group& group) const {
  return group.communicator().any("checking for pre-emption", was_signalled);
}

}  // namespace shardwright
