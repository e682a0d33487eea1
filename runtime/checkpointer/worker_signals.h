#pragma once

#include <sys/types.h>

#include <array>
#include <csignal>

namespace shardwright {

/// What a Preemption catches.
inline constexpr std::array kPreemptionSignals{SIGUSR1, SIGTERM};

/// For a worker process of `rank`. Launchers signal a rank's workers with it, and the rank needs
/// them until its last step. So from now on this process ignores those signals while `is_catching`
/// is set and the rank lives, except a SIGTERM from the rank or from its own parent. Otherwise they
/// do what they did before. `is_catching` lies in shared memory that must stay mapped for good.
void leave_signals_to(pid_t rank, const volatile int* is_catching);

}  // namespace shardwright
