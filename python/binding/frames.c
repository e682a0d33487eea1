// Python's public calls for frames need the GIL and allocate, so an allocation hook cannot use
// them. A thread's own frames do not change while it is in the hook. These headers are C only.
#define Py_BUILD_CORE_MODULE
#include "python/binding/frames.h"

#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#else
#include <internal/pycore_frame.h>
#endif

#if PY_VERSION_HEX >= 0x030D0000
#define INNERMOST_FRAME(thread) (thread)->current_frame
#define CODE_OF(frame) _PyFrame_GetCode(frame)
#else
#define INNERMOST_FRAME(thread) (thread)->cframe->current_frame
#define CODE_OF(frame) (frame)->f_code
#endif

void shardwright_walk_frames(int (*visit)(PyCodeObject* code, int offset, void* context),
                             void* context) {
  PyThreadState* thread = PyGILState_GetThisThreadState();
  if (thread == NULL) return;
  for (_PyInterpreterFrame* frame = INNERMOST_FRAME(thread); frame != NULL;
       frame = frame->previous) {
    if (_PyFrame_IsIncomplete(frame)) continue;
    const int offset = _PyInterpreterFrame_LASTI(frame) * (int)sizeof(_Py_CODEUNIT);
    if (!visit(CODE_OF(frame), offset, context)) return;
  }
}
