#pragma once

#include <memory>

#include "ps/checkpoint/manifest.h"
#include "ps/protocol.h"
#include "ps/store/shard.h"

namespace plait::ps {

// One partition's part of a checkpoint's save or load: it writes or reads "row files", each of
// which has one partition's rows of one table. A worker drives it in portions, so that no request
// takes long and progress can be shown. It runs on the server's thread, which blocks on the files;
// there is no lock. Errors are thrown, by proceed() and by the two functions below; the Store sends
// them to the worker.
class CheckpointTask {
 public:
  virtual ~CheckpointTask() = default;
  // The size of all files that the task writes or reads.
  virtual uint64_t total_bytes() const = 0;
  // Writes or reads one portion, and returns the reply for the worker. Reply::value is the bytes
  // done so far. Reply::body is empty until the task has finished, and not empty from then on.
  virtual Reply proceed() = 0;
  // Called once all servers have finished a load; until then the live tables are untouched. It
  // replaces them and returns true, and never throws. A save has nothing to do here, and returns
  // false: TableSet::mark_saved() commits it, also on a server that ran no task.
  virtual bool commit() { return false; }
};

// `tables` must outlive these tasks. `context` says which partition this is, and has the file
// system (see shard.h).

// Writes this partition's row file of each table in `manifest`, with `manifest.id` in its name.
// If the manifest lists files of earlier saves ("layers") for a table, the new file has only the
// changes since the last committed save or load. The final reply's body lists a RowFile, a file's
// record counts and checksum, for each table.
std::unique_ptr<CheckpointTask> make_save_task(TableSet& tables, const ShardContext& context,
                                               const Path& folder, const Manifest& manifest);

// Reads this partition's rows into new shards, beside the live ones. The checkpoint may have
// another number of partitions, so it reads every file whose range of keys overlaps this
// partition's, and skips the other keys.
std::unique_ptr<CheckpointTask> make_load_task(TableSet& tables, const ShardContext& context,
                                               const Path& folder, const Manifest& manifest);

}  // namespace plait::ps
