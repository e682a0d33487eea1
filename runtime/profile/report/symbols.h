#pragma once

#include <memory>
#include <string_view>

#include "runtime/plugin/profiler.h"

namespace shardwright::profile {

/// Names the code of this process, from the symbols and debug information in its binaries.
class Symbols {
 public:
  Symbols();
  ~Symbols();

  /// The function that a return address lies in, and then those inlined there.
  const std::vector<StackFrame>& frames_at(std::uintptr_t return_address);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// A demangled name without its return type, template arguments and parameters.
std::string plain_name(std::string_view demangled);

}  // namespace shardwright::profile
