// Drives the save or the load of a parameter server's checkpoint, from the first worker that has
// not closed. It keeps no state. The caller holds the job's call lock (in JobCore) throughout, also
// while this blocks on servers and files.
//
// A checkpoint is a folder with a manifest and the row files that it lists. A "layer" is the files
// that one save wrote of a table: all rows, or for a "delta" the changes since the layer before.

#include "ps/checkpoint/checkpoint.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "ps/checkpoint/manifest.h"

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

// Throws if a listed file is missing or has the wrong size. `advice` ends the error's text.
void check_files(FileSystem& files, const Path& folder, const Manifest& manifest,
                 const char* advice) {
  for (const SavedTable& table : manifest.tables) {
    for (const Layer& layer : table.layers) {
      for (size_t server = 0; server < layer.files.size(); ++server) {
        const Path path = folder / table.file_name(layer, server);
        const uint64_t wanted = layer.files[server].size_bytes(table.shape);
        try {
          const uint64_t found = File::open(files, path).size_bytes();
          if (found == wanted) continue;
          throw Error(str_format("{} is damaged: it has {} bytes, not {}", quote(path.native()),
                                 found, wanted));
        } catch (const Error& error) {
          throw Error(title_of(table.name) + ": " + Failure::from(error).text + advice);
        }
      }
    }
  }
}

// Removes the files of earlier and failed saves that the folder's manifest does not list.
void remove_unlisted_files(FileSystem& files, const Path& folder) noexcept {
  try {
    std::set<std::string> listed;
    if (files.exists(folder / kManifestName)) {
      for (const SavedTable& table : Manifest::read(files, folder).tables) {
        for (const Layer& layer : table.layers) {
          for (size_t server = 0; server < layer.files.size(); ++server) {
            listed.insert(table.file_name(layer, server));
          }
        }
      }
    }
    files.sync_folder(folder);  // Else a crash might bring back the manifest that lists them.
    for (const std::string& name : files.list(folder)) {
      if (is_save_file_name(name) && !listed.contains(name)) files.remove(folder / name);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): in doubt, files stay.
  }
}

// Creates missing parents too, and syncs each entry so that it survives a crash. That includes the
// entries that exist, since a failed save may have made them.
void make_folder(FileSystem& files, const Path& folder) {
  if (!folder.has_relative_path()) return;
  make_folder(files, folder.parent_path());
  files.make_folder(folder);
  files.sync_folder(folder.parent_path());
}

// For a delta: gives each table the layers that the checkpoint in `folder` already has. `lists` are
// the servers' replies to Command::list.
void inherit_layers(FileSystem& files, const Path& folder, const std::vector<Reply>& lists,
                    Manifest& manifest) {
  const Manifest base =
      files.exists(folder / kManifestName) ? Manifest::read(files, folder) : Manifest{};
  const auto has_base = [&](const Reply& list) { return list.value == base.id; };
  if (base.id == 0 || !std::ranges::all_of(lists, has_base)) {
    throw ArgumentError(
        str_format("a delta adds to the checkpoint that this job saved or loaded last, and {} does "
                   "not hold that; save in full",
                   quote(folder.native())));
  }
  check_files(files, folder, base, "; save in full");
  for (SavedTable& table : manifest.tables) {
    if (const SavedTable* const saved = base.find(table.name)) table.layers = saved->layers;
  }
}

// Has the servers write the row files, and then commits the save by replacing the manifest.
Task write_checkpoint(Client& client, FileSystem& files, const Path& folder, Manifest& manifest,
                      const Progress& progress) {
  const std::vector<Reply> replies =
      co_await run_tasks(client, Command::begin_save, folder, manifest, progress);
  for (SavedTable& table : manifest.tables) table.layers.push_back({manifest.id});
  for (const Reply& reply : replies) {
    const std::vector<RowFile> written = Reader(reply.body).get_list<RowFile>();
    for (size_t i = 0; i < manifest.tables.size(); ++i) {
      manifest.tables[i].layers.back().files.push_back(written.at(i));
    }
  }
  check_files(files, folder, manifest, "; all servers and workers must reach the same folder");
  const AtomicFile output(folder / kManifestName, folder / draft_name(manifest.id), files);
  output.file().write(/*offset=*/0, manifest.encode());
  output.commit();
  co_return {};
}

}  // namespace

Coroutine<Reply> save_checkpoint(Client& client, FileSystem& files, Path folder,
                                 const SaveOptions& options) {
  const std::vector<Reply> lists = co_await client.request_all({Command::list});
  Manifest manifest = Manifest::decode(lists.front().body, folder);
  if (options.delta) inherit_layers(files, folder, lists, manifest);
  manifest.id = files.random_id();
  if (!files.exists(folder / kManifestName)) make_folder(files, folder);
  remove_unlisted_files(files, folder);  // Frees the disk space of a save that was killed.
  try {
    co_await write_checkpoint(client, files, folder, manifest, options.progress);
  } catch (...) {
    remove_unlisted_files(files, folder);
    throw;
  }
  remove_unlisted_files(files, folder);
  co_await client.request_all({.command = Command::commit_save, .value = manifest.id});
  co_return {};
}

Coroutine<Reply> load_checkpoint(Client& client, FileSystem& files, Path folder,
                                 const Progress& progress) {
  const Manifest manifest = Manifest::read(files, folder);
  check_files(files, folder, manifest, /*advice=*/"");
  co_await run_tasks(client, Command::begin_load, folder, manifest, progress);
  co_await client.request_all({Command::commit});
  co_return Reply{manifest.steps};
}

}  // namespace plait::ps
