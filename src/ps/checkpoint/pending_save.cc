// Writes a save's state and manifest, and removes the files that no manifest lists. One thread uses
// a PendingSave, so there is no lock.

#include "ps/checkpoint/pending_save.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "ps/checkpoint/chain.h"
#include "ps/checkpoint/crc32c.h"

namespace plait::ps {
namespace {

// An empty file that exists from before a save's first file until after its last removal.
constexpr const char* kMarkerName = "checkpoint.saving";

// Creates missing parents too, and syncs each entry so that it survives a crash. That includes the
// entries that exist, since a failed save may have made them.
void make_folders(FileSystem& files, const Path& folder) {
  if (!folder.has_relative_path()) return;
  make_folders(files, folder.parent_path());
  files.make_folder(folder);
  files.sync_folder(folder.parent_path());
}

}  // namespace

PendingSave::PendingSave(FileSystem& files, Path folder, Manifest tables, bool delta,
                         const std::vector<uint64_t>& last_ids)
    : files_(files), folder_(std::move(folder)), manifest_(std::move(tables)) {
  manifest_.first_id = manifest_.id = files_.random_id();
  if (delta) continue_chain(last_ids);
}

void PendingSave::continue_chain(const std::vector<uint64_t>& last_ids) {
  if (const Path path = folder_ / kManifestName; files_.exists(path)) {
    previous_bytes_ = read_manifest_bytes(files_, path);
    previous_ = Manifest::decode(previous_bytes_, path);
  }
  if (!previous_ || std::ranges::count(last_ids, previous_->id) != std::ssize(last_ids)) {
    throw ArgumentError(
        str_format("a delta adds to the checkpoint that this job saved or loaded last, and {} does "
                   "not hold that; save in full",
                   quote(folder_.native())));
  }
  // Checking every file would cost more with each delta, so check the chain's two ends.
  constexpr const char* kAdvice = "; save in full";
  check_row_files(files_, folder_, *previous_, kAdvice);
  if (previous_->number > 0) {
    const Manifest first = Manifest::read(files_, folder_ / previous_->kept_name(0));
    check_row_files(files_, folder_, first, kAdvice);
  }
  manifest_.first_id = previous_->first_id;
  manifest_.previous_id = previous_->id;
  manifest_.number = previous_->number + 1;
  for (SavedTable& table : manifest_.tables) {
    if (const SavedTable* const saved = previous_->find(table.name)) table.layers = saved->layers;
  }
}

void PendingSave::begin(const std::optional<State>& state) {
  if (!state && previous_ && !previous_->state.empty()) {
    throw ArgumentError(
        str_format("{} holds the state {}, which a delta without state would drop; pass the state "
                   "again, or an empty one",
                   quote(folder_.native()), quote(previous_->state.front().name)));
  }
  if (!files_.exists(folder_ / kManifestName)) make_folders(files_, folder_);
  const bool was_marked = files_.exists(folder_ / kMarkerName);
  if (!was_marked) File::create(files_, folder_ / kMarkerName);
  marked_ = true;
  files_.sync_folder(folder_);
  // This frees the disk space of a save that was killed. Format version 1 had no marker.
  if (was_marked || !previous_ || previous_->version == 1) {
    try {
      remove_unlisted_files();
    } catch (const Error&) {
      has_leftovers_ = true;  // In doubt, files stay. A full save may replace a damaged chain.
    }
  }
  if (state && !state->empty()) write_state(*state);
}

void PendingSave::write_state(const State& state) {
  const File file = File::create(files_, folder_ / manifest_.state_name());
  uint64_t offset = 0;
  for (const auto& [name, value] : state) {
    const Bytes bytes = std::as_bytes(std::span(value));
    if (!bytes.empty()) file.write(offset, bytes);
    manifest_.state.push_back({name, bytes.size(), crc32c(/*crc=*/0, bytes)});
    offset += bytes.size();
  }
  file.sync();
}

void PendingSave::keep_previous_manifest() {
  const Path path = folder_ / manifest_.kept_name(manifest_.number - 1);
  files_.remove(path);  // A failed delta may have begun it.
  const File file = File::create(files_, path);
  file.write(/*offset=*/0, previous_bytes_);
  file.sync();
}

void PendingSave::commit(const std::vector<std::vector<RowFile>>& written) {
  for (size_t i = 0; i < manifest_.tables.size(); ++i) {
    Layer layer{manifest_.id};
    for (const std::vector<RowFile>& of_partition : written)
      layer.files.push_back(of_partition.at(i));
    manifest_.tables[i].layers = {std::move(layer)};
  }
  check_row_files(files_, folder_, manifest_,
                  "; all servers and workers must reach the same folder");
  if (previous_) keep_previous_manifest();
  if (previous_ || !manifest_.state.empty()) files_.sync_folder(folder_);
  const AtomicFile output(folder_ / kManifestName, folder_ / manifest_.draft_name(), files_);
  output.file().write(/*offset=*/0, manifest_.encode());
  output.commit();
  tidy(/*list_folder=*/!previous_ || has_leftovers_);
}

void PendingSave::abandon() noexcept {
  if (marked_) tidy(/*list_folder=*/true);
}

// Removes the files of earlier and failed saves that the folder's chain does not list.
void PendingSave::remove_unlisted_files() {
  std::set<std::string> listed;
  if (files_.exists(folder_ / kManifestName)) {
    const Manifest chain = read_chain(files_, folder_, read_latest(files_, folder_));
    listed.insert(chain.state_name());
    for (uint64_t place = 0; place < chain.number; ++place) listed.insert(chain.kept_name(place));
    for (const SavedTable& table : chain.tables) {
      table.for_each_file([&](const std::string& name, const RowFile&) { listed.insert(name); });
    }
  }
  files_.sync_folder(folder_);  // Else a crash might bring back a manifest that lists more.
  for (const std::string& name : files_.list(folder_)) {
    if (is_save_file_name(name) && !listed.contains(name)) files_.remove(folder_ / name);
  }
}

// If a removal fails, the marker stays, and the next save tries again.
void PendingSave::tidy(bool list_folder) noexcept {
  try {
    const bool replaced_state = previous_ && !previous_->state.empty();
    if (list_folder) {
      remove_unlisted_files();
    } else if (replaced_state) {
      files_.remove(folder_ / previous_->state_name());
    }
    if (list_folder || replaced_state) files_.sync_folder(folder_);
    files_.remove(folder_ / kMarkerName);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace plait::ps
