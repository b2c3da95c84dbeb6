#pragma once

#include <string>

#include "group/group_services.h"
#include "group/stalled_call.h"

namespace plait {

// Wraps a collective so that it, and its waits for other members, are recorded on the trace's
// `track`. `subject` names the call, such as "collective #41". The result is that of `run`. All
// state is in the returned coroutine, which borrows the references and belongs to whoever polls it.
CollectiveRoutine with_trace(CollectiveRoutine run, Trace& trace, std::string track,
                             const Channel& channel, const CollectiveContext& context,
                             const Call& call, std::string subject);

}  // namespace plait
