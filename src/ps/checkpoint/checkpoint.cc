#include "ps/checkpoint.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "ps/manifest.h"

namespace plait::ps {
namespace {

namespace fs = std::filesystem;

// Returns the servers' last answers.
std::vector<Answer> run_chores(Client& client, Command begin, const Path& folder,
                               const Manifest& manifest, const Progress& progress) {
  Writer arguments;
  arguments.put_text(folder.native()).put_list(manifest.encode());
  const uint64_t total_bytes = client.ask_sum({begin}, arguments.bytes());
  if (progress) progress(0, total_bytes);
  while (true) {
    std::vector<Answer> answers = client.ask_all({Command::proceed});
    uint64_t done_bytes = 0;
    for (const Answer& answer : answers) done_bytes += answer.value;
    if (progress) progress(done_bytes, total_bytes);
    if (std::ranges::none_of(answers, [](const Answer& each) { return each.body.empty(); })) {
      return answers;
    }
  }
}

// Finds a file that is missing or cut short before any is read. `advice` ends the error.
void check_files(const Path& folder, const Manifest& manifest, const char* advice) {
  for (const SavedTable& table : manifest.tables) {
    for (const Layer& layer : table.layers) {
      for (size_t server = 0; server < layer.parts.size(); ++server) {
        const Path path = folder / table.file_name(layer, server);
        const uint64_t wanted = layer.parts[server].size_bytes(table.shape);
        std::string fault;
        try {
          const uint64_t found = File::open(path).size_bytes();
          if (found == wanted) continue;
          fault =
              concat(quote(path.native()), " is damaged: it has ", found, " bytes, not ", wanted);
        } catch (const Error& error) {
          fault = Failure::from(error).text;
        }
        throw Error(concat(title_of(table.name), ": ", fault, advice));
      }
    }
  }
}

// Removes what earlier and failed saves wrote, unless the folder's manifest lists it.
void sweep(const Path& folder) noexcept {
  try {
    std::set<std::string> listed;
    if (fs::exists(folder / kManifestName)) {
      for (const SavedTable& table : Manifest::read(folder).tables) {
        for (const Layer& layer : table.layers) {
          for (size_t server = 0; server < layer.parts.size(); ++server) {
            listed.insert(table.file_name(layer, server));
          }
        }
      }
    }
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      const std::string name = entry.path().filename();
      if (is_part_name(name) && !listed.contains(name)) fs::remove(entry.path());
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): in doubt, files stay.
  }
}

void make_folder(const Path& folder) {
  std::error_code code;
  if (fs::is_directory(folder, code)) return;
  if (folder.has_relative_path()) make_folder(folder.parent_path());
  fs::create_directory(folder, code);
  if (code) {
    throw Error(concat("cannot make the folder ", quote(folder.native()), ": ", code.message()));
  }
  sync_folder(folder.parent_path());
}

void take_over_layers(const Path& folder, Manifest& manifest) {
  std::error_code code;
  const Manifest base =
      fs::exists(folder / kManifestName, code) ? Manifest::read(folder) : Manifest{};
  if (base.id == 0 || base.id != manifest.id) {
    throw ArgumentError(
        concat("a delta adds to the checkpoint that this job saved or loaded last, and ",
               quote(folder.native()), " does not hold that; save in full"));
  }
  check_files(folder, base, "; save in full");
  for (SavedTable& table : manifest.tables) {
    if (const SavedTable* const saved = base.find(table.name)) table.layers = saved->layers;
  }
}

void write_checkpoint(Client& client, const Path& folder, Manifest& manifest,
                      const Progress& progress) {
  const std::vector<Answer> answers =
      run_chores(client, Command::begin_save, folder, manifest, progress);
  for (SavedTable& table : manifest.tables) table.layers.push_back({manifest.id});
  for (const Answer& answer : answers) {
    const std::vector<Part> parts = Reader(answer.body).get_list<Part>();
    for (size_t i = 0; i < manifest.tables.size(); ++i) {
      manifest.tables[i].layers.back().parts.push_back(parts.at(i));
    }
  }
  check_files(folder, manifest, "; all servers and workers must reach the same folder");
  const Replacement replacement(folder / kManifestName, folder / draft_name(manifest.id));
  replacement.file().write(0, manifest.encode());
  replacement.commit();
}

}  // namespace

void save_checkpoint(Client& client, const Path& folder, const SaveOptions& options) {
  Manifest manifest = Manifest::decode(client.ask(0, {Command::list}).body, folder);
  if (options.delta) take_over_layers(folder, manifest);
  manifest.id = random_id();
  make_folder(folder);
  sweep(folder);  // Makes room, after a save that was killed.
  try {
    write_checkpoint(client, folder, manifest, options.progress);
  } catch (...) {
    sweep(folder);
    throw;
  }
  sweep(folder);
  client.ask_all({Command::commit});
}

uint64_t load_checkpoint(Client& client, const Path& folder, const Progress& progress) {
  const Manifest manifest = Manifest::read(folder);
  check_files(folder, manifest, "");
  run_chores(client, Command::begin_load, folder, manifest, progress);
  client.ask_all({Command::commit});
  return manifest.steps;
}

}  // namespace plait::ps
