#pragma once

#include <functional>
#include <thread>

// Starts Plait's own threads. The only state is a thread-local flag.

namespace plait {

// Starts a thread that blocks all signals but faults such as SIGSEGV, so that signals reach the
// user's threads. `name` shows in debuggers and has at most 15 characters. Throws Error if the
// system refuses. `body` must not throw.
std::thread start_thread(const char* name, std::function<void()> body);

// Allocates the calling thread's thread-local storage now, while there is still memory. The C
// library does so at first use, and ends the process if it cannot. Throwing an exception is such a
// use.
void allocate_thread_locals();

// Whether start_thread() started the calling thread.
bool on_plait_thread();

}  // namespace plait
