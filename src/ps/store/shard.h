#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/failure.h"
#include "plait/pool.h"
#include "ps/checkpoint/file_system.h"
#include "ps/row_kernels.h"
#include "ps/store/deferred_update.h"
#include "ps/store/recent_pulls.h"
#include "ps/store/row_map.h"

namespace plait::ps {

// What all shards of one replica have in common.
struct ShardContext {
  Pool& pool;  // The threads that work on rows. It must outlive the shards.
  const RowKernels& kernels;
  Partition partition = {};
  FileSystem& files = FileSystem::real();  // For checkpoints.
  // The pid of the server of each other shard that this machine holds of a table, or 0 where that
  // is unknown. A server with several shards is listed for each. They compete for memory.
  std::vector<int> neighbours = {};
};

// One partition's rows of one table: it looks them up, creates, trains and evicts them. Only the
// server's thread calls it, so there is no lock. A call spreads its keys over the pool's threads,
// which write different rows.
//
// The keys of a call must be distinct, and belong to this partition. `step` is the number of
// completed training steps. Calls that may add rows return how many keys found no room under the
// memory limit.
class Shard {
 public:
  // Creates all rows of a dense table. Throws ArgumentError if they exceed the table's memory
  // limit, or the memory of the host or a cgroup.
  Shard(std::string name, const TableSpec& spec, const ShardContext& context);

  const std::string& name() const { return name_; }
  const TableSpec& spec() const { return spec_; }
  // For a table that was loaded before it was declared. The shape must stay the same.
  void set_spec(const TableSpec& spec);
  void set_lr(double lr) { lr_ = lr; }
  double lr() const { return lr_; }

  // Writes `dim` weights for each key; a key without a row gives its initial weights. With
  // `create`, the pull is counted, and a key gets a row at its `admit_after`th pull.
  [[nodiscard]] size_t pull(std::span<const Key> keys, float* weights, bool create, uint64_t step);
  // A pull with `create` that only counts, for a replica that does not reply.
  [[nodiscard]] size_t count_pulls(std::span<const Key> keys, uint64_t step);
  // Writes the `dim` weights of one of `rows` as float32, however they are stored.
  void read_weights(Row& row, float* weights) const;
  // A byte for each key, which is 1 if its weights may have changed since a pull in `step`.
  std::vector<std::byte> find_changed(std::span<const Key> keys, uint64_t step) const;

  // Counts one optimiser step, whose gradients may come in many calls of push().
  UpdateParams begin_update(double gradient_scale);
  [[nodiscard]] size_t push(std::span<const Key> keys, const float* gradients,
                            const UpdateParams& update, uint64_t step);
  // Overwrites weights, rounded to the nearest that can be stored, and resets their optimiser
  // state.
  [[nodiscard]] size_t assign(std::span<const Key> keys, const float* weights, uint64_t step);

  // A push that is applied later, for a table without a memory limit. Until apply_deferred() has
  // returned false, the only other call allowed on the rows is pull(), after apply_deferred_for()
  // with the same keys.
  void defer_push(std::vector<RowChunk> chunks, const UpdateParams& update, uint64_t step);
  // Updates some of the deferred rows, and returns whether any are left.
  bool apply_deferred(size_t max_rows);
  void apply_deferred_for(std::span<const Key> keys);

  // Removes rows and candidates that were last used more than `max_age` steps ago, or have fewer
  // than `min_count` pulls. Returns how many rows were removed.
  size_t evict(uint64_t max_age, uint64_t min_count, uint64_t step);

  // Whether the shard stays within its share of the memory limit with `more_bytes` added.
  bool fits(size_t more_bytes) const;
  std::string describe_limit() const;
  // The error for `refused` keys that were not "stored", "trained" or "imported". Nothing for 0.
  std::optional<Failure> limit_failure(size_t refused, const char* verb) const;

  // Records that the latest checkpoint holds the current rows, so that a save of only the changes
  // can skip them.
  void mark_saved();

  // These are public for the Store and for checkpoints.
  RowMap rows;
  RowMap candidates{/*floats=*/0};  // Keys with fewer pulls than `admit_after`.
  std::vector<Key> deleted;         // Keys of the last checkpoint that have been evicted since.
  uint64_t updates = 0;             // The optimiser's step count.
  bool declared = false;  // By a worker. Otherwise the table was only loaded from a checkpoint.
  // While a replica is being filled (see server/fill.h), it ignores the memory limit, and its
  // source lists the keys that the limit refuses.
  bool ignores_limit = false;
  std::optional<std::vector<Key>> refused_keys;

 private:
  template <typename Admit, typename Body>
  void for_each_row(std::span<const Key> keys, size_t floats, Admit admit, Body body);
  template <typename GradientOf>
  size_t apply(std::span<const Key> keys, GradientOf gradient_of, const UpdateParams& update,
               uint64_t step);
  void apply_deferred_rows(const DeferredUpdate::Rows& taken);
  Row* add(RowMap& map, Key key, size_t& refused);
  Row* count_missing_key(Key key, uint32_t stamp, size_t& refused);
  Row* promote(Key key, size_t& refused);
  void initial_weights(Key key, float* weights) const;
  void initialize(Row& row) const;
  void reset_state(Row& row) const;
  size_t rows_per_task() const;

  std::string name_;
  TableSpec spec_;
  ShardContext context_;
  double lr_ = 0;
  uint64_t seed_ = 0;
  RecentPulls recent_pulls_;
  std::optional<DeferredUpdate> deferred_;
  // Scratch space of the current call. The first two have an element for each key.
  std::vector<RowMap::Hint> hints_;
  std::vector<uint8_t> missing_;
  // Each missing key's position, and its row or null.
  std::vector<std::pair<size_t, Row*>> new_rows_;
};

// All shards of one replica: what a checkpoint saves and a load replaces.
struct TableSet {
  std::map<uint64_t, std::unique_ptr<Shard>> shards;  // By table id, the hash of the name.
  uint64_t steps = 0;          // Completed steps, counted on from those of a loaded checkpoint.
  uint64_t checkpoint_id = 0;  // Of the checkpoint that was saved or loaded last.

  // Commits a save: records that checkpoint `id` holds the current rows of all tables.
  void mark_saved(uint64_t id) {
    for (const auto& [table, shard] : shards) shard->mark_saved();
    checkpoint_id = id;
  }
};

}  // namespace plait::ps
