#pragma once

#include <Python.h>

#ifdef __cplusplus
extern "C" {
#endif

/// Calls `visit` with the code and the byte offset of each of this thread's Python frames, the
/// innermost first, until it returns 0. It needs no GIL, and allocates nothing.
void shardwright_walk_frames(int (*visit)(PyCodeObject* code, int offset, void* context),
                             void* context);

#ifdef __cplusplus
}
#endif
