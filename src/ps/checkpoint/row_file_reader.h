#pragma once

#include <array>
#include <cstring>
#include <vector>

#include "ps/checkpoint/manifest.h"
#include "ps/store/row_map.h"

namespace plait::ps {

inline constexpr size_t kRowFileBufferBytes = 1 << 20;  // For one system call.

// The lists of records in a row file, in order: keys evicted since the previous save, keys that
// have too few pulls to get a row yet ("candidates"), and rows.
enum Section : uint8_t { kDeleted, kCandidates, kRows, kSections };

inline size_t record_bytes(size_t section, const TableShape& shape) {
  if (section == kDeleted) return sizeof(Key);
  return sizeof(Row) + (section == kRows ? shape.row_floats() * sizeof(float) : 0);
}

// Reads a row file from start to end, one buffer at a time. It belongs to one thread, which blocks
// on the file. The checksum is checked only at the end, so users must be safe for any bytes.
class RowFileReader {
 public:
  // Throws unless the file has the size that `contents` implies. Borrows `table`'s name and shape.
  RowFileReader(FileSystem& files, const Path& path, const SavedTable& table,
                const RowFile& contents);

  bool done() const { return section_ == kSections; }

  // Reads the next records, calls `body(section, key, record)` for each, and returns their size in
  // bytes. `index` is where `body` will look the keys up. Throws at the end of a damaged file.
  template <typename Body>
  size_t read_some(const RowMap& index, Body&& body) {
    constexpr size_t kAhead = 8;
    const auto section = static_cast<Section>(section_);
    const size_t size = record_bytes(section, table_.spec.shape);
    fill_buffer(size);
    for (size_t offset = 0; offset < buffer_.size(); offset += size) {
      if (offset + kAhead * size < buffer_.size()) index.prefetch(key_at(offset + kAhead * size));
      body(section, key_at(offset), Bytes(&buffer_[offset], size));
    }
    return buffer_.size();
  }

 private:
  void fill_buffer(size_t size_bytes);
  Key key_at(size_t offset) const {
    Key key = 0;
    std::memcpy(&key, &buffer_[offset], sizeof(key));
    return key;
  }

  const Path path_;
  const SavedTable& table_;
  const File file_;
  const uint32_t wanted_checksum_;
  std::array<uint64_t, kSections> records_left_;
  size_t section_ = kDeleted;
  uint64_t offset_ = 0;
  uint32_t checksum_ = 0;
  std::vector<std::byte> buffer_;
};

// The size of all row files that the table lists.
uint64_t row_file_bytes(const SavedTable& table);

}  // namespace plait::ps
