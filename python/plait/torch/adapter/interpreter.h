#pragma once

// What the adapter needs from Python: releasing the GIL, and Ctrl-C. No state.

#include <Python.h>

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

}  // namespace plait::adapter
