// Times a table that is called in-process on one thread: the upper bound for run.py's ps section.
//
// `plait_ps_table KEYS BATCH DIM` fills the table and prints "ready". For each number that it then
// reads, it pulls and pushes so many batches and prints their seconds on one line. Batches are
// drawn and deduplicated outside the timing.

#include <chrono>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "ps/client/sharded_batch.h"
#include "ps/store/shard.h"

namespace {

using namespace plait::ps;

Key key_of(uint64_t index) { return static_cast<Key>(index * 0x5851f42d4c957f2d); }

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  const size_t key_count = std::stoul(argv[1]);
  const size_t batch = std::stoul(argv[2]);
  const int64_t dim = std::stol(argv[3]);
  plait::Pool pool({.threads = 1});
  const TableSpec spec = TableSpec::from("items", {.dim = dim, .optimizer = RowwiseAdagrad{0.05}});
  Shard shard("items", spec, {pool, RowKernels::for_isa(plait::best_isa())});

  std::vector<Key> keys;
  std::vector<float> rows(batch * dim);
  const std::vector<float> gradients(rows.size(), 0.01F);
  size_t refused = 0;
  for (size_t index = 0; index < key_count; ++index) {
    keys.push_back(key_of(index));
    if (keys.size() < batch && index + 1 < key_count) continue;
    refused += shard.pull(keys, rows.data(), true, 0);
    keys.clear();
  }
  std::cout << "ready\n" << std::flush;

  std::mt19937_64 random(key_count);
  keys.resize(batch);
  for (uint64_t batches = 0, step = 0; std::cin >> batches;) {
    for (; batches > 0; --batches, ++step) {
      for (Key& key : keys) key = key_of(random() % key_count);
      const ShardedBatch sharded(keys, spec.shape, 1);
      const auto start = std::chrono::steady_clock::now();
      refused += shard.pull(sharded.distinct, rows.data(), true, step);
      refused += shard.push(sharded.distinct, gradients.data(), shard.begin_update(1), step);
      std::cout << plait::Seconds(std::chrono::steady_clock::now() - start).count() << ' ';
    }
    std::cout << '\n' << std::flush;
  }
  return refused == 0 && shard.rows.size() == key_count ? 0 : 1;
}
