#pragma once

#include <shardwright/group.h>

namespace shardwright {

/// Catches SIGUSR1 and SIGTERM for as long as it lives, and then puts the old handlers back. Make
/// it first in main(), since either signal ends a process that has none. There may be one at a
/// time. A process that is forked meanwhile survives them too, except a SIGTERM from its parent.
class Preemption {
 public:
  Preemption();
  Preemption(const Preemption&) = delete;
  Preemption& operator=(const Preemption&) = delete;
  ~Preemption();

  /// Collective. Whether any rank has had one of the signals. All get the same answer, and so stop
  /// at the same step.
  bool requested(const Group& group) const;
};

}  // namespace shardwright
