#pragma once

#include <exception>
#include <optional>
#include <string>

#include "ps/checkpoint/manifest.h"
#include "ps/checkpoint/worker_tables.h"
#include "ps/client/client.h"

// The workers' part of a checkpoint's save or load. The servers write and read the rows. One
// worker, the first that has not closed, handles the manifest, and tells the servers to commit once
// all have succeeded. No state; call the functions that take a Client under the job's call lock (in
// JobCore), which guards it. `folder` must be absolute.

namespace plait::ps {

// Describes the live tables, without layers.
Coroutine<Manifest> list_tables(Client& client);

// `worker` supplies the rates that it has set for the open step.
Coroutine<Reply> save_checkpoint(Client& client, FileSystem& files, Path folder,
                                 const SaveOptions& options, const WorkerTables* worker = nullptr);

// The reply's value is the number of steps that were complete when the checkpoint was saved. Unless
// `id` is 0, the folder's latest save must have that id.
Coroutine<Reply> load_checkpoint(Client& client, FileSystem& files, Path folder,
                                 const Progress& progress, uint64_t id = 0);

// A load has three parts, so that it changes no table unless every worker has taken its state. The
// first worker calls find_state(). Every worker then fills a LoadedState, and all compare their
// outcomes. At last the first calls load_checkpoint().

// The id of the folder's latest save if that has state, else 0.
uint64_t find_state(FileSystem& files, const Path& folder);

struct LoadedState {
  // `id` is from find_state(). A worker that needs nothing from the folder need not reach it.
  void read(FileSystem& files, const Path& path, uint64_t id, bool needs_manifest);
  // What the workers compare: nothing, or what went wrong.
  std::string outcome() const;

  std::optional<Manifest> latest;
  State state;
  std::exception_ptr error;
};

}  // namespace plait::ps
