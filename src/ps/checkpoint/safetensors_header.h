#pragma once

#include <map>
#include <string>
#include <vector>

#include "ps/checkpoint/file.h"

// The start of a safetensors file: the length of a JSON text as 8 bytes, and then that text, which
// describes the tensors in the rest of the file. A plain value with no shared state.

namespace plait::ps {

struct SafetensorsHeader {
  struct Tensor {
    std::string type;  // "F32", say.
    std::vector<uint64_t> shape;
    std::vector<uint64_t> offsets;  // Its first byte and its end, counted from `data_offset`.
  };

  // Throws Error unless the header is well formed, each tensor has two offsets, no two overlap,
  // and the greatest offset is the end of the file. The error does not name the file. Memory and
  // the error's length are bounded, whatever the file holds.
  static SafetensorsHeader read(const File& file);
  // Writes the header for `rows` keys followed by their weights, and returns the offset in the file
  // at which the keys belong. `table` is the table's name.
  static uint64_t write(const File& file, const std::string& table, uint64_t rows, uint64_t dim);

  std::map<std::string, Tensor> tensors = {};
  uint64_t data_offset = 0;  // Where in the file the header ends.
  uint64_t data_bytes = 0;
};

}  // namespace plait::ps
