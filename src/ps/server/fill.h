#pragma once

#include <optional>
#include <vector>

#include "ps/store/store.h"

// Copies a partition's rows to a new replica while training goes on.
//
// The new replica starts from a snapshot without rows, and executes the log like any other. What it
// computes for a key is wrong until the key's record comes, and right from then on, since records
// are in the log's order and rows are independent. Before its record, a key has had at most as many
// pulls on the new replica as on the source. So it gets no row there that the source lacks, unless
// the source's memory limit refused it. Such keys get a record at once.
//
// All of it belongs to the Server's thread, so there is no lock.

namespace plait::ps {

// Records of one table: rows or candidates as they lie in memory, or keys that have neither.
struct Records {
  enum class Kind : uint8_t { candidates, rows, absent };

  uint64_t table;
  Kind kind;
  Buffer bytes;
};

// Overwrites whatever the keys had. The store must have no deferred update.
void apply_records(Store& store, const Records& records);

// The source's pass over the tables that it had at the snapshot.
class Fill {
 public:
  // Borrows both.
  Fill(Store& store, const BufferPool& buffers);
  Fill(const Fill&) = delete;
  Fill& operator=(const Fill&) = delete;
  ~Fill();

  // The next records, of about `max_bytes`, or nothing after the last. The store must have no
  // deferred update.
  std::optional<Records> next(size_t max_bytes);
  // Call it after each entry: the records of the keys that the entry's tables have refused.
  std::vector<Records> take_refused();

 private:
  Store& store_;
  const BufferPool& buffers_;
  std::vector<uint64_t> tables_;  // Those that are left, the current one last.
  // Candidates come first, since they may become rows. Within each the pass goes downwards, since
  // erasing moves rows only that way.
  Records::Kind kind_ = Records::Kind::candidates;
  size_t left_ = SIZE_MAX;
};

}  // namespace plait::ps
