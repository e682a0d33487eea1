#pragma once

namespace shardwright {

/// Whether this process has a Preemption that has had a signal.
bool is_being_preempted();

}  // namespace shardwright
