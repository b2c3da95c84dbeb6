#pragma once

#include <optional>
#include <vector>

#include "ps/checkpoint/manifest.h"

namespace plait::ps {

// The file work of one save, all but the row files, which the servers write between begin() and
// commit(). It belongs to the worker that leads the save, and blocks on the files. The destructor
// touches no file: what an unfinished save leaves, the next one removes.
//
// A delta does the same work however long the chain is (see chain.h). So it does not list the
// folder, unless it finds the marker file that an unfinished save has left.
class PendingSave {
 public:
  // `tables` describes the live tables, without layers. This reads and checks, and writes nothing.
  // For a delta, `last_ids` has each partition's id of the checkpoint that it saved or loaded last.
  PendingSave(FileSystem& files, Path folder, Manifest tables, bool delta,
              const std::vector<uint64_t>& last_ids);

  // What the servers are to write. A table that has layers gets a delta.
  const Manifest& plan() const { return manifest_; }

  // Makes room, and writes the user's state.
  void begin(const std::optional<State>& state);
  // Replaces the latest manifest, and removes the files that this supersedes. `written` has each
  // partition's row files, in the order of the plan's tables.
  void commit(const std::vector<std::vector<RowFile>>& written);
  // Removes what a failed save has written. Call it only if no server is still writing.
  void abandon() noexcept;

 private:
  void continue_chain(const std::vector<uint64_t>& last_ids);
  void write_state(const State& state);
  void keep_previous_manifest();
  void remove_unlisted_files();
  void tidy(bool list_folder) noexcept;

  FileSystem& files_;
  const Path folder_;
  Manifest manifest_;
  std::optional<Manifest> previous_;  // The manifest that a delta adds to, and its bytes.
  std::vector<std::byte> previous_bytes_;
  bool marked_ = false;         // begin() has got as far as the marker.
  bool has_leftovers_ = false;  // Of an earlier save, which begin() could not remove.
};

}  // namespace plait::ps
