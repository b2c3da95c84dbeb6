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

namespace fs = std::filesystem;

// Starts a CheckpointTask on every server, and drives them all to their end. Returns the servers'
// last replies. A reply's value is the bytes done, and it has a body once that task has finished.
std::vector<Reply> run_tasks(Client& client, Command begin, const Path& folder,
                             const Manifest& manifest, const Progress& progress) {
  Writer arguments;
  arguments.put_text(folder.native()).put_list(manifest.encode());
  const uint64_t total_bytes = client.request_sum({begin}, arguments.bytes());
  if (progress) progress(0, total_bytes);
  while (true) {
    std::vector<Reply> replies = client.request_all({Command::proceed});
    uint64_t done_bytes = 0;
    for (const Reply& reply : replies) done_bytes += reply.value;
    if (progress) progress(done_bytes, total_bytes);
    const auto is_done = [](const Reply& reply) { return !reply.body.empty(); };
    if (std::ranges::all_of(replies, is_done)) return replies;
  }
}

// Throws if a listed file is missing or has the wrong size. `advice` ends the error's text.
void check_files(const Path& folder, const Manifest& manifest, const char* advice) {
  for (const SavedTable& table : manifest.tables) {
    for (const Layer& layer : table.layers) {
      for (size_t server = 0; server < layer.files.size(); ++server) {
        const Path path = folder / table.file_name(layer, server);
        const uint64_t wanted = layer.files[server].size_bytes(table.shape);
        try {
          const uint64_t found = File::open(path).size_bytes();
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
void remove_unlisted_files(const Path& folder) noexcept {
  try {
    std::set<std::string> listed;
    if (fs::exists(folder / kManifestName)) {
      for (const SavedTable& table : Manifest::read(folder).tables) {
        for (const Layer& layer : table.layers) {
          for (size_t server = 0; server < layer.files.size(); ++server) {
            listed.insert(table.file_name(layer, server));
          }
        }
      }
    }
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      const std::string name = entry.path().filename();
      if (is_save_file_name(name) && !listed.contains(name)) fs::remove(entry.path());
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): in doubt, files stay.
  }
}

// Creates missing parents too, and syncs each new entry so that it survives a crash.
void make_folder(const Path& folder) {
  std::error_code code;
  if (fs::is_directory(folder, code)) return;
  if (folder.has_relative_path()) make_folder(folder.parent_path());
  fs::create_directory(folder, code);
  if (code) {
    throw Error(
        str_format("cannot make the folder {}: {}", quote(folder.native()), code.message()));
  }
  sync_folder(folder.parent_path());
}

// For a delta: gives each table the layers that the checkpoint in `folder` already has.
void inherit_layers(const Path& folder, Manifest& manifest) {
  std::error_code code;
  const Manifest base =
      fs::exists(folder / kManifestName, code) ? Manifest::read(folder) : Manifest{};
  if (base.id == 0 || base.id != manifest.id) {
    throw ArgumentError(
        str_format("a delta adds to the checkpoint that this job saved or loaded last, and {} does "
                   "not hold that; save in full",
                   quote(folder.native())));
  }
  check_files(folder, base, "; save in full");
  for (SavedTable& table : manifest.tables) {
    if (const SavedTable* const saved = base.find(table.name)) table.layers = saved->layers;
  }
}

// Has the servers write the row files, and then commits the save by replacing the manifest.
void write_checkpoint(Client& client, const Path& folder, Manifest& manifest,
                      const Progress& progress) {
  const std::vector<Reply> replies =
      run_tasks(client, Command::begin_save, folder, manifest, progress);
  for (SavedTable& table : manifest.tables) table.layers.push_back({manifest.id});
  for (const Reply& reply : replies) {
    const std::vector<RowFile> files = Reader(reply.body).get_list<RowFile>();
    for (size_t i = 0; i < manifest.tables.size(); ++i) {
      manifest.tables[i].layers.back().files.push_back(files.at(i));
    }
  }
  check_files(folder, manifest, "; all servers and workers must reach the same folder");
  const AtomicFile output(folder / kManifestName, folder / draft_name(manifest.id));
  output.file().write(/*offset=*/0, manifest.encode());
  output.commit();
}

}  // namespace

void save_checkpoint(Client& client, const Path& folder, const SaveOptions& options) {
  Manifest manifest =
      Manifest::decode(client.request_one(/*server=*/0, {Command::list}).body, folder);
  if (options.delta) inherit_layers(folder, manifest);
  manifest.id = random_id();
  make_folder(folder);
  remove_unlisted_files(folder);  // Frees the disk space of a save that was killed.
  try {
    write_checkpoint(client, folder, manifest, options.progress);
  } catch (...) {
    remove_unlisted_files(folder);
    throw;
  }
  remove_unlisted_files(folder);
  client.request_all({Command::commit});
}

uint64_t load_checkpoint(Client& client, const Path& folder, const Progress& progress) {
  const Manifest manifest = Manifest::read(folder);
  check_files(folder, manifest, /*advice=*/"");
  run_tasks(client, Command::begin_load, folder, manifest, progress);
  client.request_all({Command::commit});
  return manifest.steps;
}

}  // namespace plait::ps
