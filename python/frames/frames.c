// Python's public calls for frames need the GIL and allocate, so an allocation hook cannot use
// them. A thread's own frames do not change while it is in the hook. These headers are C only.
#define Py_BUILD_CORE_MODULE
#include <Python.h>

#include "python/frames/frames.h"

#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#elif PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#else
#include <frameobject.h>
#endif

#if PY_VERSION_HEX >= 0x030D0000
#define INNERMOST_FRAME(thread) (thread)->current_frame
#define CODE_OF(frame) _PyFrame_GetCode(frame)
#else
#define INNERMOST_FRAME(thread) (thread)->cframe->current_frame
#define CODE_OF(frame) (frame)->f_code
#endif

static void walk(int (*visit)(void* code, int offset, void* context), void* context) {
  PyThreadState* thread = PyGILState_GetThisThreadState();
  if (thread == NULL) return;
#if PY_VERSION_HEX >= 0x030B0000
  for (_PyInterpreterFrame* frame = INNERMOST_FRAME(thread); frame != NULL;
       frame = frame->previous) {
    if (_PyFrame_IsIncomplete(frame)) continue;
    const int offset = _PyInterpreterFrame_LASTI(frame) * (int)sizeof(_Py_CODEUNIT);
    if (!visit(CODE_OF(frame), offset, context)) return;
  }
#else
  for (PyFrameObject* frame = thread->frame; frame != NULL; frame = frame->f_back) {
    if (!visit(frame->f_code, frame->f_lasti * (int)sizeof(_Py_CODEUNIT), context)) return;
  }
#endif
}

static struct ShardwrightText view_of(PyObject* text) {
  return (struct ShardwrightText){PyUnicode_DATA(text), PyUnicode_GET_LENGTH(text),
                                  PyUnicode_KIND(text)};
}

static struct ShardwrightCode describe(void* object) {
  PyCodeObject* code = object;
#if PY_VERSION_HEX >= 0x030B0000
  PyObject* name = code->co_qualname;
#else
  PyObject* name = code->co_name;
#endif
  return (struct ShardwrightCode){view_of(name), view_of(code->co_filename), code->co_firstlineno};
}

static int line_at(void* code, int offset) { return PyCode_Addr2Line(code, offset); }

static struct ShardwrightAllocator allocator(int of_buffers) {
  PyMemAllocatorEx own;
  PyMem_GetAllocator(of_buffers ? PYMEM_DOMAIN_MEM : PYMEM_DOMAIN_OBJ, &own);
  return (struct ShardwrightAllocator){own.ctx, own.malloc, own.calloc, own.realloc, own.free};
}

static void set_allocator(int of_buffers, struct ShardwrightAllocator to) {
  PyMemAllocatorEx own = {to.context, to.allocate, to.allocate_zeros, to.resize, to.free};
  PyMem_SetAllocator(of_buffers ? PYMEM_DOMAIN_MEM : PYMEM_DOMAIN_OBJ, &own);
}

static struct ShardwrightFrameReader reader = {walk, describe, line_at, allocator, set_allocator};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "shardwright._frames"};

PyMODINIT_FUNC PyInit__frames(void) {
  PyObject* module = PyModule_Create(&definition);
  PyObject* capsule = PyCapsule_New(&reader, SHARDWRIGHT_FRAMES_CAPSULE, NULL);
  if (module != NULL && PyModule_AddObjectRef(module, "reader", capsule) != 0) Py_CLEAR(module);
  Py_XDECREF(capsule);
  return module;
}
