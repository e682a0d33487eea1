#pragma once

#include <pthread.h>

#include <string>

namespace shardwright::kit {

/// The library call that another thread is in, such as "in PMPI_Barrier, called from tests+0x1f2e".
/// It interrupts that thread's sleep and takes over a signal, so it is for a job about to be ended.
std::string whereabouts_of(pthread_t thread);

}  // namespace shardwright::kit
