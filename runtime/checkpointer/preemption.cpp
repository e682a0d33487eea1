#include <shardwright/preemption.h>

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <utility>

#include "runtime/checkpointer/preempted.h"
#include "runtime/checkpointer/worker_signals.h"
#include "runtime/group/communicator.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

std::atomic<bool> is_catching = false;
std::atomic<bool> was_signalled = false;
std::array<struct sigaction, kPreemptionSignals.size()> old_actions;
pid_t catching_process = 0;
// `is_catching` again, in memory that forked workers share.
volatile int* shown_to_workers = nullptr;

void become_worker() {
  const volatile int* of_parent = std::exchange(shown_to_workers, nullptr);
  if (!is_catching.exchange(false)) return;
  for (std::size_t i = 0; i < kPreemptionSignals.size(); ++i)
    sigaction(kPreemptionSignals[i], &old_actions[i], nullptr);
  leave_signals_to(catching_process, of_parent);
}

}  // namespace

Preemption::Preemption() {
  if (shown_to_workers == nullptr) {
    void* page =
        mmap(nullptr, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) throw std::bad_alloc();
    shown_to_workers = static_cast<int*>(page);
  }
  if (is_catching.exchange(true)) fail<UsageError>("there is a Preemption already");
  [[maybe_unused]] static const int watched = pthread_atfork(nullptr, nullptr, become_worker);
  catching_process = getpid();
  *shown_to_workers = 1;
  was_signalled = false;
  struct sigaction action {};
  action.sa_handler = [](int) { was_signalled = true; };
  action.sa_flags = SA_RESTART;
  for (std::size_t i = 0; i < kPreemptionSignals.size(); ++i)
    sigaction(kPreemptionSignals[i], &action, &old_actions[i]);
}

Preemption::~Preemption() {
  if (catching_process != getpid()) return;  // A forked worker's copy catches nothing.
  // A launcher may repeat its signal, which must not end a rank that is leaving in good order.
  for (std::size_t i = 0; i < kPreemptionSignals.size(); ++i) {
    if (!was_signalled || old_actions[i].sa_handler != SIG_DFL)
      sigaction(kPreemptionSignals[i], &old_actions[i], nullptr);
  }
  *shown_to_workers = 0;
  is_catching = false;
}

bool is_being_preempted() { return is_catching && was_signalled; }

bool Preemption::requested(const Group& group) const {
  return group.communicator().any("checking for pre-emption", was_signalled);
}

}  // namespace shardwright
