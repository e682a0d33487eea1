#include "runtime/checkpointer/worker_signals.h"

#include <unistd.h>

#include <cerrno>

namespace shardwright {
namespace {

pid_t served_rank = 0;
const volatile int* rank_is_catching = nullptr;
std::array<struct sigaction, kPreemptionSignals.size()> worker_actions;

bool is_for_the_rank(int number, pid_t sender) {
  if (number == SIGTERM && (sender == served_rank || sender == getppid() || sender == getpid()))
    return false;
  const int interrupted_errno = errno;
  const bool is_caught = *rank_is_catching != 0 && kill(served_rank, 0) == 0;
  errno = interrupted_errno;
  return is_caught;
}

void handle_in_worker(int number, siginfo_t* info, void* context) {
  if (is_for_the_rank(number, info->si_pid)) return;
  const struct sigaction& action = worker_actions[number == kPreemptionSignals[0] ? 0 : 1];
  if (action.sa_handler == SIG_DFL) {
    std::signal(number, SIG_DFL);
    std::raise(number);
  } else if ((action.sa_flags & SA_SIGINFO) != 0) {
    action.sa_sigaction(number, info, context);
  } else {
    action.sa_handler(number);
  }
}

}  // namespace

void leave_signals_to(pid_t rank, const volatile int* is_catching) {
  served_rank = rank;
  rank_is_catching = is_catching;
  for (std::size_t i = 0; i < kPreemptionSignals.size(); ++i) {
    struct sigaction action {};
    sigaction(kPreemptionSignals[i], nullptr, &action);
    if (action.sa_sigaction == handle_in_worker || action.sa_handler == SIG_IGN) continue;
    worker_actions[i] = action;
    // A handler of Python's runs only if the signal interrupts the call that Python waits in.
    const bool restarts = action.sa_handler == SIG_DFL || (action.sa_flags & SA_RESTART) != 0;
    action.sa_sigaction = handle_in_worker;
    action.sa_flags = SA_SIGINFO | (restarts ? SA_RESTART : 0);
    sigaction(kPreemptionSignals[i], &action, nullptr);
  }
}

}  // namespace shardwright
