#pragma once

#include <optional>

#include <shardwright/memory_profile.h>

#include "runtime/profile/account.h"
#include "runtime/profile/process_memory.h"

namespace shardwright::profile {

/// The highest levels since the sample before. The kernel's are above those at the start.
struct Sample {
  double seconds = 0;
  Highs highs;
  ProcessMemory process;
  std::int64_t children = 0;
};

/// What PyTorch's CUDA allocator says of the whole process.
struct TorchCuda {
  std::int64_t allocated = 0;
  std::int64_t reserved = 0;
};

struct StepEnd {
  std::int64_t step = 0;
  double seconds = 0;
  std::int64_t allocated = 0;
  std::optional<TorchCuda> torch_cuda;
};

enum class Ending { finished, exception, limit };

/// A process's place in its job.
struct Seat {
  int rank = 0;
  int ranks = 1;
};

/// All that a scope has seen on one rank.
struct Recording {
  Seat seat;
  Ending ending = Ending::finished;
  std::int64_t limit = 0;
  std::optional<double> limit_crossed_at;
  ProcessMemory before;
  /// Code under these is not the user's own, and is not blamed.
  std::vector<std::string> library_folders;
  std::vector<Sample> samples;
  std::vector<StepEnd> step_ends;
  Statement statement;
};

}  // namespace shardwright::profile
