#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "runtime/group_handle.h"

// How a process gets into a job that takes newcomers. growth.cc has the members' side, and the
// argument why there is never a second job. These functions block the calling thread.

namespace plait {

// The most time that a new world gets to form. A stopped newcomer holds the job up for as long.
inline constexpr Seconds kLongestForming{10};

// Starts the job with the launcher's ranks. It must give up, with an Error, if its argument returns
// true, which means that the job is running after all.
using StartJob = std::function<Group(const std::function<bool()>& job_is_running)>;

struct JoinRequest {
  std::shared_ptr<const JoinSettings> settings;
  Seconds timeout;
  StartJob start_job = nullptr;                    // Empty if this process only joins.
  std::optional<Rank> launch_rank = std::nullopt;  // See application_id().
  // For a rank that comes back: its first context, and the addresses of the members that it knew.
  std::shared_ptr<ContextCore> origin = nullptr;
  std::vector<Ip> known_ips = {};
};

// Applies to the running job, and returns the group to which that grows. Calls `start_job` instead
// if no job runs.
Group enter_job(const JoinRequest& request);

// Forms the runtime of a grown job, as `offer` says, and returns its world. `broadcast` carries the
// ticket. A process without an `origin` gets a first context. The forming ends with CancelledError
// if `give_up` returns true while the ranks still gather.
Group form_grown_world(const std::shared_ptr<const JoinSettings>& settings,
                       const std::shared_ptr<ContextCore>& origin, const JoinOffer& offer,
                       const std::string& name, StartOptions start,
                       std::function<std::string(const std::string&)> broadcast);

}  // namespace plait
