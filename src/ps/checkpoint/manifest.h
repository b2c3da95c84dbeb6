#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ps/checkpoint/file.h"
#include "ps/table_spec.h"

// A save's manifest, which describes the tables and lists the files; docs/formats.md gives the
// bytes. Plain values with no shared state.

namespace plait::ps {

inline constexpr const char* kManifestName = "checkpoint.plait";
inline constexpr uint32_t kFormatVersion = 2;

// Describes a row file, which is one partition's part of one table: the number of records of each
// kind, and the file's checksum.
struct RowFile {
  uint64_t deleted = 0;     // Keys evicted since the previous save.
  uint64_t candidates = 0;  // Keys with too few pulls to have a row yet.
  uint64_t rows = 0;
  uint32_t checksum = 0;
  uint32_t unused = 0;

  uint64_t size_bytes(const TableShape& shape) const;
};

// What one save wrote of a table. The first layer is a full save, and each later one a "delta": the
// changes since the layer before.
struct Layer {
  uint64_t id = 0;                  // Of that save.
  std::vector<RowFile> files = {};  // By partition.
};

struct SavedTable {
  std::string name;
  TableSpec spec;
  double lr = 0;         // The current rate. `spec` has the declared one.
  uint64_t updates = 0;  // The optimiser's step count.
  std::vector<Layer> layers = {};

  std::string file_name(const Layer& layer, size_t partition) const;

  // Calls `body(file name, RowFile)` for each file, in the order in which they apply.
  template <typename Body>
  void for_each_file(Body&& body) const {
    for (const Layer& layer : layers) {
      for (size_t partition = 0; partition < layer.files.size(); ++partition) {
        body(file_name(layer, partition), layer.files[partition]);
      }
    }
  }
};

// One of the user's named values. They lie one after another in the save's state file.
struct StateEntry {
  std::string name;
  uint64_t size_bytes = 0;
  uint32_t checksum = 0;
};

// On disk, a manifest lists only its own save's layers, and names the manifest before it. A full
// save and its deltas form a "chain"; see chain.h.
struct Manifest {
  // Both throw an Error that names the file. decode() uses `path` only for that.
  static Manifest read(FileSystem& files, const Path& path);
  static Manifest decode(Bytes bytes, const Path& path);
  // In the current format version.
  std::vector<std::byte> encode() const;

  // Points into `tables`. Null if no table has this name.
  const SavedTable* find(const std::string& name) const;

  std::string state_name() const;
  uint64_t state_bytes() const;
  // Where the next delta keeps manifest number `place` of this chain.
  std::string kept_name(uint64_t place) const;
  // Under this name the manifest is written, and then renamed.
  std::string draft_name() const;

  uint64_t id = 0;           // Of the save.
  uint64_t steps = 0;        // The training steps that were complete at the save.
  uint64_t first_id = 0;     // Of the chain's first manifest.
  uint64_t previous_id = 0;  // Of the manifest before this one, or 0.
  uint64_t number = 0;       // How many manifests come before this one.
  std::vector<SavedTable> tables = {};
  std::vector<StateEntry> state = {};
  uint32_t version = kFormatVersion;  // Of the bytes that were decoded.
};

// The bytes of a manifest's file.
std::vector<std::byte> read_manifest_bytes(FileSystem& files, const Path& path);

// Whether this is one of the names above, of any save.
bool is_save_file_name(const std::string& name);

// Throws MismatchError unless the two shapes are equal.
void require_saved_shape(const std::string& name, const TableShape& saved,
                         const TableShape& declared);

}  // namespace plait::ps
