#pragma once

#include "plait/group.h"

// Tells `plait run --restart` which of this machine's processes are in the job, so that it knows
// whom to wait for once the job has finished. PLAIT_MEMBERS_FILE names a file of this rank's own,
// which python/plait/launch/_members.py reads. Without that variable nothing happens, and errors
// are ignored. No state but the file.

namespace plait {

// `world` holds all ranks of a job that takes newcomers.
void record_members(const Group& world);
// Records the `survivors` of `group`, unless that held only a part of the job.
void record_survivors(const Group& group, const Group& survivors);

}  // namespace plait
