#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ps/client.h"
#include "ps/files.h"

// A table as the tensors "keys" and "weights" of a safetensors file. The leading worker streams it
// while the others wait.

namespace plait::ps {

void export_table(Client& client, const TableState& table, const Path& path,
                  const Progress& progress);
// Checks the whole file before it changes a row.
void import_table(Client& client, TableState& table, const Path& path, const Progress& progress);

struct TensorEntry {
  std::string type;
  std::vector<uint64_t> shape;
  std::vector<uint64_t> offsets;
};

// The tensors of a file's JSON header, by name. Throws Error.
std::map<std::string, TensorEntry> parse_safetensors_header(std::string_view json);

}  // namespace plait::ps
