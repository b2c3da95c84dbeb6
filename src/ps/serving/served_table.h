#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "plait/ps_checkpoint.h"
#include "ps/checkpoint/row_file_reader.h"
#include "ps/row_kernels.h"
#include "ps/store/row_map.h"

namespace plait::ps {

// One version of a checkpoint's table, with weights only. It has no lock: any threads may call the
// const methods at once, but merge_some() needs exclusive access.
//
// Deltas are first read into a map of their own, the "changes", which a pull lays over the rows. So
// a new version goes into service at once and whole, and its changes are then merged into the rows
// in small portions, between pulls. That leaves the version before it invalid.
class ServedTable {
 public:
  // Called with the size of each buffer that has been read. It may throw.
  using OnRead = std::function<void(size_t size_bytes)>;

  // Reads and checks all of `saved`'s layers. With `before`, which must have no changes left, they
  // are deltas to that version, and its rows are shared and not touched. `initial` may be null.
  ServedTable(FileSystem& files, const Path& folder, const SavedTable& saved,
              const ServedTable* before, const InitialRows* initial, const OnRead& on_read);

  TableInfo info() const;
  size_t dim() const { return spec_.shape.dim; }
  // Writes `dim` floats for each key.
  void pull(const RowKernels& kernels, std::span<const Key> keys, float* weights) const;

  bool has_changes() const { return changes_ != nullptr; }
  // After the last portion it returns the changes, so that the caller can free them without a lock.
  std::unique_ptr<RowMap> merge_some();

 private:
  void store(RowMap& map, Section section, Key key, Bytes record) const;
  void count_rows();

  std::string name_;
  TableSpec spec_;
  uint64_t seed_;
  std::shared_ptr<RowMap> rows_;
  std::unique_ptr<RowMap> changes_;  // Null if there are none. Row::count is 1 for a deleted key.
  size_t merged_ = 0;                // Of the changes.
  size_t size_ = 0;
};

}  // namespace plait::ps
