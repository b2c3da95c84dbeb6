// Drives the save or the load of a parameter server's checkpoint, from the first worker that has
// not closed. It keeps no state. The caller holds the job's call lock (in JobCore) throughout, also
// while this blocks on servers and files.
//
// A checkpoint is a folder with a manifest and the row files that it lists. A "layer" is the files
// that one save wrote of a table: all rows, or for a "delta" the changes since the layer before.

#include "ps/checkpoint/checkpoint.h"

#include <algorithm>

#include "base/text.h"
#include "ps/checkpoint/chain.h"
#include "ps/checkpoint/pending_save.h"

namespace plait::ps {
namespace {

// Starts a CheckpointTask on every server, and drives them all to their end. Returns the servers'
// last replies. A reply's value is the bytes done, and it has a body once that task has finished.
Coroutine<std::vector<Reply>> run_tasks(Client& client, Command begin, const Path& folder,
                                        const Manifest& manifest, const Progress& progress) {
  Writer arguments;
  arguments.put_text(folder.native()).put_list(manifest.encode());
  const uint64_t total_bytes = co_await client.request_sum({begin}, arguments.bytes());
  if (progress) progress(0, total_bytes);
  while (true) {
    std::vector<Reply> replies = co_await client.request_all({Command::proceed});
    uint64_t done_bytes = 0;
    for (const Reply& reply : replies) done_bytes += reply.value;
    if (progress) progress(done_bytes, total_bytes);
    const auto is_done = [](const Reply& reply) { return !reply.body.empty(); };
    if (std::ranges::all_of(replies, is_done)) co_return replies;
  }
}

void require_save_id(const Path& folder, const Manifest& latest, uint64_t id) {
  if (id == 0 || latest.id == id) return;
  throw Error(str_format("{} was replaced during the load, or is not the same on all workers",
                         quote((folder / kManifestName).native())));
}

// What a load has the servers read: the whole chain, with all its files in place.
Manifest plan_load(FileSystem& files, const Path& folder, uint64_t id) {
  Manifest chain = read_chain(files, folder, read_latest(files, folder));
  require_save_id(folder, chain, id);
  for (const SavedTable& table : chain.tables) require_full_layer(folder, table);
  check_row_files(files, folder, chain);
  return chain;
}

// `lists` are the servers' replies to Command::list.
PendingSave plan_save(FileSystem& files, const Path& folder, const std::vector<Reply>& lists,
                      bool delta, const WorkerTables* worker, uint64_t steps) {
  Manifest tables = Manifest::decode(lists.front().body, folder);
  if (worker != nullptr) worker->apply_rates(tables, steps);
  std::vector<uint64_t> last_ids;
  last_ids.reserve(lists.size());
  for (const Reply& list : lists) last_ids.push_back(list.value);
  return {files, folder, std::move(tables), delta, last_ids};
}

std::vector<std::vector<RowFile>> written_files(const std::vector<Reply>& replies) {
  std::vector<std::vector<RowFile>> written;
  written.reserve(replies.size());
  for (const Reply& reply : replies) written.push_back(Reader(reply.body).get_list<RowFile>());
  return written;
}

}  // namespace

Coroutine<Manifest> list_tables(Client& client) {
  const Reply list = co_await client.request_one(/*partition=*/0, {Command::list});
  co_return Manifest::decode(list.body, "tables");
}

Coroutine<Reply> save_checkpoint(Client& client, FileSystem& files, Path folder,
                                 const SaveOptions& options, const WorkerTables* worker) {
  const std::vector<Reply> lists = co_await client.request_all({Command::list});
  PendingSave save = plan_save(files, folder, lists, options.delta, worker, client.steps());
  try {
    save.begin(options.state ? std::optional(options.state()) : std::nullopt);
    const std::vector<Reply> replies =
        co_await run_tasks(client, Command::begin_save, folder, save.plan(), options.progress);
    save.commit(written_files(replies));
  } catch (const PeerError&) {
    throw;  // A server may still be writing, so the next save removes the files.
  } catch (const TimeoutError&) {
    throw;
  } catch (...) {
    save.abandon();
    throw;
  }
  co_await client.request_all({.command = Command::commit_save, .value = save.plan().id});
  co_return {};
}

Coroutine<Reply> load_checkpoint(Client& client, FileSystem& files, Path folder,
                                 const Progress& progress, uint64_t id) {
  const Manifest chain = plan_load(files, folder, id);
  co_await run_tasks(client, Command::begin_load, folder, chain, progress);
  co_await client.request_all({Command::commit});
  co_return Reply{chain.steps};
}

uint64_t find_state(FileSystem& files, const Path& folder) {
  const Manifest latest = read_latest(files, folder);
  return latest.state.empty() ? 0 : latest.id;
}

void LoadedState::read(FileSystem& files, const Path& path, uint64_t id, bool needs_manifest) {
  try {
    const Path folder = resolve(path);
    latest = read_latest(files, folder);
    require_save_id(folder, *latest, id);
    if (id != 0) state = read_state(files, folder, *latest);
  } catch (const Error&) {
    if (id != 0 || needs_manifest) throw;
  }
}

std::string LoadedState::outcome() const {
  constexpr size_t kMaxBytes = 600;
  if (!error) return "";
  return str_format(", which fails: {}", shorten(describe_cause(error), kMaxBytes));
}

}  // namespace plait::ps
