#pragma once

// Finds the line of the user's program that has called Plait, for ContextOptions::call_site. It
// serves this module and the PyTorch adapter alike.

#include <cstdint>
#include <string>

namespace plait::python {

// "file:line" of the calling thread's innermost frame in the user's own code. If all frames are of
// installed code, it is the innermost one outside PyTorch, Plait and the standard library. Empty if
// there is none, as on a thread that Python does not know.
//
// The thread may hold the GIL or not. It waits for the GIL only when it meets an instruction for
// the first time, except on interpreters with PLAIT_FRAMES_NEED_GIL.
std::string find_call_site();

// The same for the thread with that threading.get_ident(), which should be blocked. It needs the
// GIL.
std::string find_call_site_of(uint64_t thread_id);

// For the interpreter's exit, which frees the frames of daemon threads. Waits for the calls of
// find_call_site() that are under way, and makes later ones return nothing. The GIL must not be
// held.
void stop_finding_call_sites();

}  // namespace plait::python
