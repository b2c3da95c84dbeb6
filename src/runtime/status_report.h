#pragma once

#include <string>

#include "runtime/protocol_stack.h"

namespace plait {

// A JSON report of this rank's waits and groups. Each list in it ends with the item that takes it
// beyond `list_bytes`. `stack` is null while the rank starts. Callers hold the event loop's lock.
std::string status_report(Loop& loop, const ProtocolStack* stack, size_t list_bytes);

// A JSON report of the Python stacks of this process's threads, of at most kMaxStatusAnswerBytes.
// It may take a second, so callers must not hold the loop's lock.
std::string stacks_report();

}  // namespace plait
