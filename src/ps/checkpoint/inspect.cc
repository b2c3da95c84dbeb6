// Lists and verifies a checkpoint, for plait::ps::inspect(). No shared state.

#include <algorithm>

#include "base/failure.h"
#include "plait/ps_checkpoint.h"
#include "ps/checkpoint/chain.h"
#include "ps/checkpoint/row_file_reader.h"

namespace plait::ps {
namespace {

class Inspection {
 public:
  Inspection(FileSystem& files, const Path& folder, const Progress& progress)
      : files_(files), folder_(folder), progress_(progress) {}

  CheckpointReport run(const Manifest& latest) && {
    report_ = {latest.version, latest.steps};
    for (const StateEntry& entry : latest.state) report_.state_bytes[entry.name] = entry.size_bytes;
    attempt([&] { read_state(files_, folder_, latest); });

    // Without the whole chain, the latest save's own files can still be checked.
    Manifest chain = latest;
    const bool whole = attempt([&] { chain = read_chain(files_, folder_, latest); });
    std::ranges::sort(chain.tables, {}, &SavedTable::name);
    report_.deltas = latest.number;
    report_.size_bytes = done_bytes_ = latest.state_bytes();
    for (const SavedTable& table : chain.tables) {
      report_.size_bytes += row_file_bytes(table);
      // A manifest of format version 1 may list several saves.
      report_.deltas = std::max<uint64_t>(report_.deltas + 1, table.layers.size()) - 1;
    }
    for (const SavedTable& table : chain.tables) {
      if (whole) attempt([&] { require_full_layer(folder_, table); });
      add_table(table);
    }
    return std::move(report_);
  }

 private:
  // Records a failure of `step` as a problem. Returns whether there was none.
  template <typename Step>
  bool attempt(Step step) {
    try {
      step();
      return true;
    } catch (const Error& error) {
      report_.problems.push_back(Failure::from(error).text);
      return false;
    }
  }

  void add_table(const SavedTable& table) {
    const TableSpec& spec = table.spec;
    // Deltas repeat and delete keys, so counting their rows takes the set of keys.
    const bool counts_keys = !spec.shape.dense() && table.layers.size() > 1;
    RowMap keys(/*floats=*/0);
    size_t records = 0;
    const auto count = [&](Section section, Key key, Bytes) {
      if (section == kRows) ++records;
      if (!counts_keys) return;
      if (section == kDeleted) keys.erase(key);
      if (section == kRows && keys.find(key) == nullptr) keys.insert(key);
    };
    table.for_each_file([&](const std::string& name, const RowFile& contents) {
      std::optional<RowFileReader> reader;
      bool sound = attempt([&] { reader.emplace(files_, folder_ / name, table, contents); });
      while (sound && !reader->done()) {
        sound = attempt([&] { done_bytes_ += reader->read_some(keys, count); });
        if (progress_) progress_(done_bytes_, report_.size_bytes);
      }
    });
    const size_t size = spec.shape.rows().value_or(counts_keys ? keys.size() : records);
    report_.tables.push_back(
        {{table.name, spec.shape.dim, spec.shape.rows(), spec.shape.weight_type, size},
         spec.shape_only ? spec.shape.describe() : spec.describe(),
         spec.shape_only ? std::nullopt : std::optional(table.lr),
         table.updates,
         row_file_bytes(table)});
  }

  FileSystem& files_;
  const Path& folder_;
  const Progress& progress_;
  CheckpointReport report_;
  uint64_t done_bytes_ = 0;
};

}  // namespace

CheckpointReport inspect(const Path& folder, const Progress& progress) {
  constexpr int kAttempts = 3;
  FileSystem& files = FileSystem::real();
  const Path resolved = resolve(folder);
  for (int attempt = 1;; ++attempt) {
    const Manifest latest = read_latest(files, resolved);
    CheckpointReport report = Inspection(files, resolved, progress).run(latest);
    // A job that saves meanwhile removes the files that it supersedes. That is no damage.
    if (report.problems.empty() || attempt == kAttempts) return report;
    if (read_latest(files, resolved).id == latest.id) return report;
  }
}

}  // namespace plait::ps
