#pragma once

#include <string>
#include <vector>

#include "base/trace.h"
#include "runtime/protocol_stack.h"

// The trace of a rank that is still running. These take the event loop's lock themselves.

namespace plait {

// A span for each pending operation, from its start until now. The trace itself gets a wait only
// when that ends.
std::vector<Trace::Event> waits_in_progress(Loop& loop);

// The name of this rank's part of the timeline. The world must have formed.
std::string trace_process_name(ProtocolStack& stack);

// A copy of this rank's trace, with the waits in progress. Each page is a comma-separated list of
// events, which fits in an answer to `plait status`. The pages of all ranks make one timeline.
std::vector<std::string> trace_pages(ProtocolStack& stack);

}  // namespace plait
