#pragma once

#include "runtime/profile/stacks.h"

namespace shardwright::profile {

/// A stack with its names, the outermost frame first.
using NamedStack = std::vector<const Frame*>;

struct Blame {
  /// The innermost line of the user's own code, or else the function that says most.
  const Frame* place = nullptr;
  /// The function further in that allocated; may be null.
  const Frame* through = nullptr;
};

/// The stack is not empty.
Blame blame(const NamedStack& stack, std::span<const std::string> library_folders);

/// The text of a frame's line, if its source is at hand.
std::string source_line(const Frame& frame);

}  // namespace shardwright::profile
