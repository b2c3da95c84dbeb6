#pragma once

#include <map>
#include <vector>

#include "ps/row_kernels.h"
#include "ps/store/shard.h"
#include "simulator/tables_script.h"

namespace plait::sim::tables {

const ps::RowKernels& row_kernels();
// A pool that starts no thread.
Pool& single_thread();

// A row, or a candidate if it has no values.
struct Record {
  bool operator==(const Record&) const = default;

  uint32_t stamp = 0;
  uint32_t count = 0;
  std::vector<uint32_t> bits = {};  // The stored weights and the optimiser's state.
};

// What a checkpoint holds.
struct Contents {
  struct Table {
    std::map<Key, Record> records;
    uint64_t updates = 0;
  };

  // Tables that the store lacks are empty.
  static Contents of(const Script& script, const ps::TableSet& store);
  // The keys of one partition.
  Contents part(const Script& script, size_t partition) const;
  // Describes the first difference, or is empty.
  std::string difference(const Contents& wanted) const;

  std::vector<Table> tables;
  uint64_t steps = 0;
};

// Sync mode, computed serially on one ordered map a table. It shares only the arithmetic of a row
// with the product.
class Reference {
 public:
  explicit Reference(const Script& script);

  // Each returns whether a memory limit has refused a key.
  bool count_pull(const Batch& batch);
  bool step(size_t open_workers);

  std::vector<float> weights(const Batch& batch) const;
  // For the calls that are no pull.
  void apply(const Call& call, size_t worker, size_t round);
  void close(size_t worker) { workers_[worker] = {}; }
  double measure(size_t table, size_t open_workers) const;
  uint64_t evict(const Round& round);
  void load(const Contents& saved);

  const Contents& contents() const { return contents_; }

 private:
  using Gradients = std::map<Key, std::vector<float>>;
  struct Worker {
    std::map<size_t, Gradients> gradients;
    std::map<size_t, double> rates;
  };

  uint64_t seed_of(size_t table) const;
  bool fits(size_t table, Key key, bool as_row) const;
  bool admit(size_t table, Key key);
  Gradients total(size_t table) const;

  const Script& script_;
  Contents contents_;
  std::vector<double> rates_;
  std::vector<Worker> workers_;
  std::vector<std::vector<Key>> last_pushed_;  // By table, in the order of the push.
};

}  // namespace plait::sim::tables
