#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "plait/array.h"
#include "plait/export.h"
#include "plait/ps.h"

// Reads the parameter server's checkpoints without a job: to serve their rows, or to verify them.

namespace plait::ps {

struct TableInfo {
  std::string name;
  size_t dim = 0;
  std::optional<int64_t> rows = std::nullopt;  // Of a dense table.
  WeightType weight_type = WeightType::float32;
  size_t size = 0;  // The rows that it has.
};

// What a table gives for a key without a row. See TableOptions.
struct InitialRows {
  Initializer init = {};
  int64_t seed = 0;
};

struct OpenOptions {
  // A thread calls refresh() after every `interval`, and warns if that fails. Such an object
  // cannot be used in the child of a fork.
  bool follow = false;
  Seconds interval{1};
  // By table, in place of what is saved. Format version 1 saved none, so that without this a pull
  // of an unknown key throws ArgumentError.
  std::map<std::string, InitialRows> initial_rows = {};
  // Called while the constructor reads.
  Progress progress = nullptr;
};

struct TableKeys {
  std::string table;
  std::span<const Key> keys;
};

// A checkpoint's weights in this process's memory, without the optimiser's state. Copies share it.
// Any thread may call it, and pulls run side by side, also during a refresh. Each call sees one
// version of the checkpoint, whole.
class PLAIT_API ReadOnlyCheckpoint {
 public:
  // Reads and verifies all files. Throws an Error that names one that is missing or damaged.
  explicit ReadOnlyCheckpoint(const std::filesystem::path& folder, const OpenOptions& options = {});

  // In the order of their names.
  std::vector<TableInfo> tables() const;
  // Throws ArgumentError if there is none of this name.
  TableInfo table(const std::string& name) const;
  // The training steps that were complete at the save.
  uint64_t steps() const;
  // Each version has its own, which never changes.
  std::shared_ptr<const State> state() const;

  // A float32 array of shape [keys, dim] that owns its memory. Unknown keys give their initial
  // rows.
  Array pull(const std::string& table, std::span<const Key> keys) const;
  // An array for each request, all from one version.
  std::vector<Array> pull(const std::vector<TableKeys>& requests) const;

  // Takes up the folder's latest save, and returns whether that is a new one. Of a chain of deltas
  // it reads only the new files. If it throws, the old version stays in service.
  bool refresh(const Progress& progress = {}) const;
  // Stops following and frees the rows. Later calls throw CancelledError.
  void close() const;

 private:
  class Core;

  std::shared_ptr<Core> core_;
};

struct CheckpointReport {
  struct Table {
    TableInfo info;  // Its `size` is a guess if a file is damaged.
    std::string options;
    std::optional<double> lr = std::nullopt;  // The current rate. Format version 1 lacks it.
    uint64_t updates = 0;
    uint64_t size_bytes = 0;  // Of its files.
  };

  uint32_t version = 0;  // Of the format.
  uint64_t steps = 0;
  uint64_t deltas = 0;
  uint64_t size_bytes = 0;                           // Of the row files and the state.
  std::vector<Table> tables = {};                    // In the order of their names.
  std::map<std::string, uint64_t> state_bytes = {};  // By name.
  std::vector<std::string> problems = {};            // One for each damaged or missing file.
};

// Reads every file of a checkpoint, and checks every checksum. Throws Error only if the folder has
// no manifest that can be read.
PLAIT_API CheckpointReport inspect(const std::filesystem::path& folder,
                                   const Progress& progress = {});

}  // namespace plait::ps
