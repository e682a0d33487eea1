#pragma once

#include <cstdint>

namespace shardwright::command {

/// The most resident memory that the process has had.
std::int64_t peak_resident_memory();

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
