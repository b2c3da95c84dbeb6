#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ps/checkpoint/file.h"
#include "ps/table_spec.h"

// A checkpoint's manifest, which lists its tables and their row files; docs/formats.md gives the
// bytes. Plain values with no shared state.

namespace plait::ps {

inline constexpr const char* kManifestName = "checkpoint.plait";

// Describes a row file, which is one server's part of one table: the number of records of each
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
  std::vector<RowFile> files = {};  // By server.
};

struct SavedTable {
  std::string name;
  TableShape shape;
  uint64_t updates = 0;  // The optimiser's step count.
  std::vector<Layer> layers = {};

  std::string file_name(const Layer& layer, size_t server) const;
};

struct Manifest {
  // Both throw an Error that names the file. decode() uses `folder` only for that.
  static Manifest read(FileSystem& files, const Path& folder);
  static Manifest decode(Bytes bytes, const Path& folder);
  std::vector<std::byte> encode() const;

  // Points into `tables`. Null if no table has this name.
  const SavedTable* find(const std::string& name) const;

  uint64_t id = 0;     // Of the latest save.
  uint64_t steps = 0;  // The training steps that were complete at that save.
  std::vector<SavedTable> tables = {};
};

// Whether this is the name of a row file or of a manifest's draft, from any save.
bool is_save_file_name(const std::string& name);
// The name under which save `id` writes its manifest, before it renames the file.
std::string draft_name(uint64_t id);

// Throws MismatchError unless the two shapes are equal.
void require_saved_shape(const std::string& name, const TableShape& saved,
                         const TableShape& declared);

}  // namespace plait::ps
