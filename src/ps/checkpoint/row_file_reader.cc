// Reads and checks a row file; docs/formats.md gives its layout. No shared state.

#include "ps/checkpoint/row_file_reader.h"

#include <algorithm>

#include "base/text.h"
#include "ps/checkpoint/chain.h"
#include "ps/checkpoint/crc32c.h"

namespace plait::ps {

RowFileReader::RowFileReader(FileSystem& files, const Path& path, const SavedTable& table,
                             const RowFile& contents)
    : path_(path),
      table_(table),
      file_(open_sized(files, path, contents.size_bytes(table.spec.shape))),
      wanted_checksum_(contents.checksum),
      records_left_{contents.deleted, contents.candidates, contents.rows} {}

// Reads records of the current section, each of `size_bytes`.
void RowFileReader::fill_buffer(size_t size_bytes) {
  uint64_t& left = records_left_[section_];
  const size_t records = std::min<uint64_t>(left, divide_up(kRowFileBufferBytes, size_bytes));
  buffer_.resize(records * size_bytes);
  file_.read(offset_, buffer_);
  offset_ += buffer_.size();
  checksum_ = crc32c(checksum_, buffer_);
  left -= records;
  if (left == 0) ++section_;
  if (done() && checksum_ != wanted_checksum_) {
    throw Error(str_format("{}, a file of {}, is damaged: its checksum is wrong",
                           quote(path_.native()), title_of(table_.name)));
  }
}

uint64_t row_file_bytes(const SavedTable& table) {
  uint64_t sum = 0;
  for (const Layer& layer : table.layers) {
    for (const RowFile& contents : layer.files) sum += contents.size_bytes(table.spec.shape);
  }
  return sum;
}

}  // namespace plait::ps
