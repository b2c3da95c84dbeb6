#pragma once

#include "ps/checkpoint/file.h"
#include "ps/client/client.h"

// The part of a checkpoint's save or load that one worker, the first that has not closed, performs
// while the others wait. The servers write and read the rows. This worker handles the manifest,
// which lists the files, and tells the servers to commit once all have succeeded. No state; call
// these under the job's call lock (in JobCore), which guards the Client. `folder` must be absolute.

namespace plait::ps {

Coroutine<Reply> save_checkpoint(Client& client, FileSystem& files, Path folder,
                                 const SaveOptions& options);
// The reply's value is the number of steps that were complete when the checkpoint was saved.
Coroutine<Reply> load_checkpoint(Client& client, FileSystem& files, Path folder,
                                 const Progress& progress);

}  // namespace plait::ps
