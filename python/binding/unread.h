#pragma once

#include "python/binding/call.h"

namespace shardwright::python {

/// Adds UnreadCheckpoint: one that has been opened, and from which DCP's planner picks boxes.
void bind_unread(nb::module_& module);

}  // namespace shardwright::python
