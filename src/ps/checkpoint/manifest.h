#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ps/files.h"
#include "ps/spec.h"

// The list of a checkpoint's files. docs/formats.md gives the bytes.

namespace plait::ps {

inline constexpr const char* kManifestName = "checkpoint.plait";

// One server's file of one table in one save.
struct Part {
  uint64_t deleted = 0;
  uint64_t candidates = 0;
  uint64_t rows = 0;
  uint32_t checksum = 0;
  uint32_t unused = 0;

  uint64_t size_bytes(const Shape& shape) const;
};

// What one save wrote of a table. Each applies on top of those before it.
struct Layer {
  uint64_t id = 0;
  std::vector<Part> parts = {};  // By server.
};

struct SavedTable {
  std::string name;
  Shape shape;
  uint64_t updates = 0;
  std::vector<Layer> layers = {};

  std::string file_name(const Layer& layer, size_t server) const;
};

struct Manifest {
  // Both throw an Error that names the file.
  static Manifest read(const Path& folder);
  static Manifest decode(Bytes bytes, const Path& folder);
  std::vector<std::byte> encode() const;

  const SavedTable* find(const std::string& name) const;

  uint64_t id = 0;  // Of the latest save.
  uint64_t steps = 0;
  std::vector<SavedTable> tables = {};
};

// Whether a save would give a file this name.
bool is_part_name(const std::string& name);
// The manifest of save `id` while it is written; such a name as well.
std::string draft_name(uint64_t id);

// Throws MismatchError unless they are equal.
void require_saved_shape(const std::string& name, const Shape& saved, const Shape& declared);

}  // namespace plait::ps
