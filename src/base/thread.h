#pragma once

#include <functional>
#include <thread>

namespace plait {

// Starts a thread that takes no signals, so that they reach the user's threads. `name` shows in
// debuggers and has at most 15 characters. Throws Error if the system refuses. `body` must not
// throw.
std::thread start_thread(const char* name, std::function<void()> body);

// The C library allocates a thread's variables at their first use, and ends the process if it
// cannot. Throwing uses some. This makes those of the calling thread while there is still memory.
void allocate_thread_locals();

// Whether start_thread() started the calling thread.
bool on_plait_thread();

}  // namespace plait
