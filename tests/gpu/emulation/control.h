#pragma once

#include <cstdint>

// How tests steer the emulation. They find these with dlsym(), so that the same programs also run
// on real GPUs.
namespace shardwright::emulation {

enum class Event {
  allocation,      ///< As a failure: cuMemAlloc() is out of memory.
  pinning,         ///< cuMemHostAlloc() is.
  copy,            ///< The copy does not happen, and every later call on its GPU fails.
  kernel,          ///< The same for a kernel.
  nccl_start,      ///< The communicator fails to start.
  nccl_stall,      ///< The communicator goes on starting for ever.
  nccl_operation,  ///< The group of calls never ends, and its communicator has an error.
  nccl_silence,    ///< The group of calls never ends, and nothing says so.
};

extern "C" {
/// Lets `successes` more events of this kind pass in this process, and makes the next one fail. A
/// negative number calls that off.
void shardwright_emulation_fail(Event event, int successes);
/// Makes the GPUs that have failed usable again, which on real ones takes a new process.
void shardwright_emulation_recover();
/// How many there have been in this process.
std::int64_t shardwright_emulation_count(Event event);
}

}  // namespace shardwright::emulation
