#pragma once

#include "ps/client.h"
#include "ps/files.h"

// The leading worker's share of a save or a load, while the others wait. The servers write and read
// the rows; it keeps the manifest, and tells them to commit once all have succeeded.

namespace plait::ps {

void save_checkpoint(Client& client, const Path& folder, const SaveOptions& options);
// Returns the checkpoint's steps.
uint64_t load_checkpoint(Client& client, const Path& folder, const Progress& progress);

}  // namespace plait::ps
