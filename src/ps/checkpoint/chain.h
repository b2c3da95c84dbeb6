#pragma once

#include <string>

#include "ps/checkpoint/manifest.h"

// Reads a checkpoint's folder, all but the rows. No shared state; the calls block on the files, and
// throw an Error that names the one at fault.
//
// The folder holds a "chain": a full save and its deltas, each with a manifest. The latest manifest
// is the file kManifestName. A delta keeps a copy of the manifest that it replaces, and names that
// copy in the new one. So no save writes or reads a list that grows with the chain.

namespace plait::ps {

inline Manifest read_latest(FileSystem& files, const Path& folder) {
  return Manifest::read(files, folder / kManifestName);
}

// Returns `latest` with the layers of the earlier saves too. If the chain contains the save
// `known_id`, the layers up to it are left out and its manifest is not read; `previous_id` of the
// result is then `known_id`.
Manifest read_chain(FileSystem& files, const Path& folder, Manifest latest, uint64_t known_id = 0);

// Throws if the table's first layer, as a full save, lacks rows of a dense table.
void require_full_layer(const Path& folder, const SavedTable& table);

// Opens a file, and throws unless it has this size.
File open_sized(FileSystem& files, const Path& path, uint64_t size_bytes);

// Throws if a listed row file is missing or has the wrong size. `advice` ends the error's text.
void check_row_files(FileSystem& files, const Path& folder, const Manifest& manifest,
                     const char* advice = "");

// Reads the state of the latest save, and checks it.
State read_state(FileSystem& files, const Path& folder, const Manifest& latest);

// Returns `body(latest)`. A save removes the files that it supersedes, so if `body` fails while a
// job replaces the latest manifest, this starts again with the new one.
template <typename Body>
auto with_latest(FileSystem& files, const Path& folder, Body&& body) {
  constexpr int kAttempts = 8;
  Manifest latest = read_latest(files, folder);
  for (int attempt = 1;; ++attempt) {
    try {
      return body(latest);
    } catch (const CancelledError&) {
      throw;
    } catch (const Error&) {
      Manifest newer = read_latest(files, folder);
      if (newer.id == latest.id || attempt == kAttempts) throw;
      latest = std::move(newer);
    }
  }
}

}  // namespace plait::ps
