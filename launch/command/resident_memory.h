#pragma once

#include <cstdint>

namespace shardwright::command {

/// Watches the process's resident memory, mapped files included, from its construction on.
class ResidentMemory {
 public:
  ResidentMemory();
  /// The highest level since then, above the level then.
  std::int64_t peak_growth() const;

 private:
  std::int64_t start_;
};

}  // namespace shardwright::command
