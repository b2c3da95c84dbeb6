// Reads frames as each version of CPython lays them out. Only this file includes the interpreter's
// internal headers, so it is compiled by itself. No state.

#include <patchlevel.h>

#if PY_VERSION_HEX >= 0x030B0000 && PY_VERSION_HEX < 0x030F0000
#define Py_BUILD_CORE_MODULE 1
#endif

#include "frames.h"

#if PLAIT_FRAMES_NEED_GIL || PY_VERSION_HEX < 0x030B0000
#include <frameobject.h>
#elif PY_VERSION_HEX < 0x030E0000
#include <internal/pycore_frame.h>
#else
#include <internal/pycore_interpframe.h>
#endif

namespace plait::python {
namespace {

#if PLAIT_FRAMES_NEED_GIL

using NativeFrame = PyFrameObject;

// The running frame holds another reference to each of these objects.
template <typename Object>
Object* borrow(Object* object) {
  Py_XDECREF(object);
  return object;
}

NativeFrame* current(PyThreadState* thread) { return borrow(PyThreadState_GetFrame(thread)); }
NativeFrame* previous(NativeFrame* frame) { return borrow(PyFrame_GetBack(frame)); }

Frame read_frame(NativeFrame* frame) {
  if (frame == nullptr) return {};
  return {frame, borrow(PyFrame_GetCode(frame)), PyFrame_GetLasti(frame),
          borrow(PyFrame_GetGlobals(frame))};
}

#elif PY_VERSION_HEX < 0x030B0000

using NativeFrame = PyFrameObject;

NativeFrame* current(PyThreadState* thread) { return thread->frame; }
NativeFrame* previous(NativeFrame* frame) { return frame->f_back; }

Frame read_frame(NativeFrame* frame) {
  if (frame == nullptr) return {};
  return {frame, frame->f_code, frame->f_lasti * static_cast<int>(sizeof(_Py_CODEUNIT)),
          frame->f_globals};
}

#else

using NativeFrame = _PyInterpreterFrame;

#if PY_VERSION_HEX < 0x030D0000
NativeFrame* current(PyThreadState* thread) { return thread->cframe->current_frame; }
PyCodeObject* code_of(NativeFrame* frame) { return frame->f_code; }
#else
NativeFrame* current(PyThreadState* thread) { return thread->current_frame; }
PyCodeObject* code_of(NativeFrame* frame) { return _PyFrame_GetCode(frame); }
#endif
NativeFrame* previous(NativeFrame* frame) { return frame->previous; }

// Passes over the frames that have not started, and those that only mark an entry from C.
Frame read_frame(NativeFrame* frame) {
  while (frame != nullptr && _PyFrame_IsIncomplete(frame)) frame = previous(frame);
  if (frame == nullptr) return {};
  return {frame, code_of(frame),
          _PyInterpreterFrame_LASTI(frame) * static_cast<int>(sizeof(_Py_CODEUNIT)),
          frame->f_globals};
}

#endif

}  // namespace

Frame innermost_frame(PyThreadState* thread) { return read_frame(current(thread)); }

Frame caller_of(const Frame& frame) {
  return read_frame(previous(static_cast<NativeFrame*>(frame.handle)));
}

}  // namespace plait::python
