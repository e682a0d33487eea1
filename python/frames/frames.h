#pragma once

// python/frames/ is `shardwright._frames`, which shows the memory profiler Python's stacks and
// allocators. It goes beyond the stable ABI, to which the binding keeps, and so is built for each
// version of Python. It uses nothing of the project.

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

/// As PyMemAllocatorEx.
struct ShardwrightAllocator {
  void* context;
  void* (*allocate)(void* context, size_t size);
  void* (*allocate_zeros)(void* context, size_t count, size_t size);
  void* (*resize)(void* context, void* address, size_t size);
  void (*free)(void* context, void* address);
};

/// What the capsule points to. None of these allocates, and only the last two need the GIL.
struct ShardwrightFrameReader {
  /// Calls `visit` with the code object and the byte offset of each of this thread's Python frames,
  /// the innermost first, until it returns 0.
  void (*walk)(int (*visit)(void* code, int offset, void* context), void* context);
  struct ShardwrightCode (*describe)(void* code);
  int (*line_at)(void* code, int offset);
  /// Two allocators share Python's pools: that of objects, and that of their buffers.
  struct ShardwrightAllocator (*allocator)(int of_buffers);
  void (*set_allocator)(int of_buffers, struct ShardwrightAllocator allocator);
};
