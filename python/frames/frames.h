#pragma once

// python/frames/ is `shardwright._frames`, which shows the memory profiler Python's stacks. It
// reads the interpreter's private structures, and so is built for each version of Python, while the
// binding keeps to the stable ABI. It uses nothing of the project.

#include <stddef.h>  // NOLINT(modernize-deprecated-headers)
#include <stdint.h>  // NOLINT(modernize-deprecated-headers)

#define SHARDWRIGHT_FRAMES_CAPSULE "shardwright._frames.reader"

/// A view of a Python string, whose letters take 1, 2 or 4 bytes each.
struct ShardwrightText {
  const void* letters;
  size_t length;
  int width;
};

struct ShardwrightCode {
  struct ShardwrightText name;
  struct ShardwrightText file;
  int first_line;
};

/// What the capsule points to. None of these needs the GIL, or allocates.
struct ShardwrightFrameReader {
  /// Calls `visit` with the code object and the byte offset of each of this thread's Python frames,
  /// the innermost first, until it returns 0.
  void (*walk)(int (*visit)(void* code, int offset, void* context), void* context);
  struct ShardwrightCode (*describe)(void* code);
  int (*line_at)(void* code, int offset);
};
