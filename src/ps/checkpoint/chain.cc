// Follows a checkpoint's chain of manifests, checks the sizes of its files, and reads its state. No
// shared state.

#include "ps/checkpoint/chain.h"

#include <algorithm>
#include <map>

#include "base/failure.h"
#include "base/text.h"
#include "ps/checkpoint/crc32c.h"

namespace plait::ps {

Manifest read_chain(FileSystem& files, const Path& folder, Manifest latest, uint64_t known_id) {
  std::map<std::string, SavedTable*> tables;
  for (SavedTable& table : latest.tables) {
    tables[table.name] = &table;
    std::ranges::reverse(table.layers);  // They are collected from the newest to the oldest.
  }
  for (uint64_t place = latest.number; place > 0 && latest.previous_id != known_id; --place) {
    const Path path = folder / latest.kept_name(place - 1);
    const Manifest earlier = Manifest::read(files, path);
    const auto require = [&](bool fits) {
      if (!fits) throw Error(quote(path.native()) + " is damaged, or is from another checkpoint");
    };
    require(earlier.id == latest.previous_id && earlier.number == place - 1);
    for (const SavedTable& table : earlier.tables) {
      const auto found = tables.find(table.name);
      require(found != tables.end() && found->second->spec.shape == table.spec.shape);
      std::vector<Layer>& layers = found->second->layers;
      layers.insert(layers.end(), table.layers.rbegin(), table.layers.rend());
    }
    latest.previous_id = earlier.previous_id;
    require((place == 1) == (earlier.previous_id == 0));
  }
  for (SavedTable& table : latest.tables) std::ranges::reverse(table.layers);
  return latest;
}

void require_full_layer(const Path& folder, const SavedTable& table) {
  uint64_t rows = 0;
  if (!table.layers.empty()) {
    for (const RowFile& row_file : table.layers.front().files) rows += row_file.rows;
  }
  const TableShape& shape = table.spec.shape;
  if (!table.layers.empty() && (!shape.dense() || rows == shape.dense_rows)) return;
  throw Error(str_format("{} is damaged: it lacks rows of {}",
                         quote((folder / kManifestName).native()), title_of(table.name)));
}

File open_sized(FileSystem& files, const Path& path, uint64_t size_bytes) {
  File file = File::open(files, path);
  if (const uint64_t found = file.size_bytes(); found != size_bytes) {
    throw Error(str_format("{} is damaged: it has {} bytes, not {}", quote(path.native()), found,
                           size_bytes));
  }
  return file;
}

void check_row_files(FileSystem& files, const Path& folder, const Manifest& manifest,
                     const char* advice) {
  for (const SavedTable& table : manifest.tables) {
    try {
      table.for_each_file([&](const std::string& name, const RowFile& contents) {
        open_sized(files, folder / name, contents.size_bytes(table.spec.shape));
      });
    } catch (const Error& error) {
      throw Error(title_of(table.name) + ": " + Failure::from(error).text + advice);
    }
  }
}

State read_state(FileSystem& files, const Path& folder, const Manifest& latest) {
  State state;
  if (latest.state.empty()) return state;
  const Path path = folder / latest.state_name();
  const File file = open_sized(files, path, latest.state_bytes());
  uint64_t offset = 0;
  for (const StateEntry& entry : latest.state) {
    std::string& value = state[entry.name];
    value.resize(entry.size_bytes);
    const std::span bytes = std::as_writable_bytes(std::span(value));
    file.read(offset, bytes);
    if (crc32c(/*crc=*/0, bytes) != entry.checksum) {
      throw Error(str_format("{} is damaged: the checksum of state {} is wrong",
                             quote(path.native()), quote(entry.name)));
    }
    offset += entry.size_bytes;
  }
  return state;
}

}  // namespace plait::ps
