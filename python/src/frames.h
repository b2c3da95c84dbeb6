#pragma once

// Walks the Python frames of the calling thread. They cannot change while that thread is in C code,
// so this needs no GIL where the interpreter's layout is known. No state.

#include <Python.h>

namespace plait::python {

// For other interpreters the functions use Python's public API.
#if PY_VERSION_HEX >= 0x030F0000 || defined(Py_GIL_DISABLED)
#define PLAIT_FRAMES_NEED_GIL 1
#else
#define PLAIT_FRAMES_NEED_GIL 0
#endif

// A running function. The pointers are borrowed from its frame.
struct Frame {
  void* handle = nullptr;  // Null beyond the outermost frame.
  PyCodeObject* code = nullptr;
  int offset = 0;  // Of the current instruction, in bytes.
  PyObject* globals = nullptr;
};

// `thread` must be the calling thread's, unless that holds the GIL.
Frame innermost_frame(PyThreadState* thread);
Frame caller_of(const Frame& frame);

}  // namespace plait::python
