#pragma once

#include <span>

#include "shard/piece.h"

namespace shardwright::cuda {

/// The copy kernel's one argument: a strided copy of units, which are elements or, in a copy that
/// converts nothing, the widest words that the rows allow.
struct CopyJob {
  static constexpr int kMostAxes = 65;  // A tensor's, and one for the words of an element.
  static constexpr int kMostTypes = 8;

  const std::byte* source;
  std::byte* target;
  std::int64_t units;
  int axis_count;
  /// Bytes in one load and one store, to which every address is aligned.
  int source_word;
  int target_word;

  /// The rest is for a conversion, which works on each real number of an element in turn.
  bool converts;
  int numbers;
  int source_size;
  int target_size;
  bool has_sign_bit;
  ElementOps ops;
  int type_count;
  DType types[kMostTypes];

  /// Innermost first.
  Axis axes[kMostAxes];
};

CopyJob make_copy_job(std::span<const Axis> axes, const Conversion& conversion,
                      const std::byte* source, std::byte* target);

/// The compiled kernel, as cuModuleLoadData() takes it; null in a build without nvcc. Any
/// one-dimensional grid does the whole job.
const void* copy_kernel_image();
constexpr const char* kCopyKernelName = "shardwright_copy";

}  // namespace shardwright::cuda
