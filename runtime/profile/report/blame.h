#pragma once

#include "runtime/plugin/profiler.h"

namespace shardwright::profile {

/// A stack with its names, the outermost frame first.
using NamedStack = std::vector<const StackFrame*>;

/// The frames that a report names for an allocation.
struct Blame {
  /// The innermost line of the user's own code, or else the most informative frame.
  const StackFrame* place = nullptr;
  /// The function further in that allocated; may be null.
  const StackFrame* through = nullptr;
};

/// The stack must not be empty. Code under `library_folders` is not the user's own.
Blame blame(const NamedStack& stack, std::span<const std::string> library_folders);

/// The text of a frame's line, if its source is at hand.
std::string source_line(const StackFrame& frame);

}  // namespace shardwright::profile
