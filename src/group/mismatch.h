#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/coroutine.h"
#include "base/failure.h"
#include "cluster/groups/channel.h"
#include "collective/algorithms.h"
#include "collective/call.h"

// Words the error of a collective on which the members disagree. The functions are collectives
// themselves, so all members must run them at the same point, and with the same `sequence` (see
// attempt()). Their state is in their coroutines, which borrow the reference arguments and belong
// to whoever runs the call.

namespace plait {

// One record of bytes for each member, by member.
using SharedRecords = std::vector<std::vector<std::byte>>;

// An all-gather of one record from each member, of any length up to 1 MiB. For rare events only.
Coroutine<SharedRecords> share_records(CollectiveContext& context, const Channel& channel,
                                       uint32_t sequence, Writer own);

// Gives all members a list of what each has passed, such as "\n  ranks 0-2: text".
Coroutine<std::string> list_texts(CollectiveContext& context, const Channel& channel,
                                  uint32_t sequence, std::string own);

// Follows an attempt() with `sequence` that returned false. Gives all members the same
// MismatchError, which groups them by what they called. `subject` is such as "collective #41", and
// `call_site` may be empty. The exchanges use `shared_sequence`, which is surely equal on all.
//
// The attempt also fails if only some members compare call sites, although those agree. Then this
// runs the call again without that comparison, and returns nothing.
Coroutine<std::optional<Failure>> settle_disagreement(CollectiveContext& context,
                                                      const Channel& channel, Call& call,
                                                      uint32_t sequence, std::string subject,
                                                      std::string call_site,
                                                      uint32_t shared_sequence);

}  // namespace plait
