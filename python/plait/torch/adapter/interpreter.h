#pragma once

// What the adapter needs from Python: releasing the GIL, Ctrl-C, and the caller's source line. No
// state.

#include <Python.h>

#include <string>

namespace plait::adapter {

// Releases the GIL for a scope, if this thread holds it. Whatever may wait for the callback thread
// needs this, because callbacks take the GIL.
class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_ = nullptr;
};

// On the main thread, runs Python's pending signal handlers and throws what they raise.
void check_signals();

// "file:line" of this thread's innermost Python frame outside PyTorch and Plait, or "".
std::string call_site();

}  // namespace plait::adapter
