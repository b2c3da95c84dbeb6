#pragma once

#include "ps/checkpoint/file.h"
#include "ps/client/client.h"

// Exports and imports a table as the tensors "keys" and "weights" of a safetensors file. The first
// worker that has not closed streams the rows while the others wait. No state; call these under the
// job's call lock (in JobCore), which guards the Client.

namespace plait::ps {

// Replaces `path` atomically, and removes the drafts of earlier exports to it. Throws if a server
// is lost meanwhile.
Coroutine<Reply> export_table(Client& client, const TableState& table, Path path,
                              const Progress& progress);
// Checks the whole file before it changes a row.
Coroutine<Reply> import_table(Client& client, std::shared_ptr<TableState> table, Path path,
                              const Progress& progress);

}  // namespace plait::ps
