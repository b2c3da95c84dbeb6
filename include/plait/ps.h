#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "plait/array.h"
#include "plait/error.h"
#include "plait/export.h"
#include "plait/group.h"

// The parameter server: tables whose rows live on some ranks, and are trained by others.

namespace plait::ps {

using Key = int64_t;

// The key of a text: XXH64 of its bytes. It is the same on every machine and in every release.
PLAIT_API Key hash_to_key(std::string_view text, int64_t seed = 0);

enum class Layout : uint8_t {
  block,        // The first ranks serve, the next ones work.
  interleaved,  // Servers and workers are each spread evenly over the hosts.
  colocated,    // Every rank works, and serves on a thread.
};

enum class Mode : uint8_t {
  sync,   // A step's gradients are averaged over the workers and applied once.
  stale,  // Each push is applied as it comes; no worker is more than `staleness` steps ahead.
  async,  // The same without a bound.
};

struct JobOptions {
  // Totals. By default one server (interleaved: one a host), and all other ranks work.
  std::optional<int> servers = std::nullopt;
  std::optional<int> workers = std::nullopt;
  Layout layout = Layout::block;
  Mode mode = Mode::sync;
  std::optional<int> staleness = std::nullopt;  // For Mode::stale only; by default 1.
  // Each row is on this many servers, and the job goes on while one of them lives.
  int replicas = 1;
  // The job goes on without dead workers while this many are left. By default it needs all.
  std::optional<int> min_workers = std::nullopt;
};

// `weight_decay` times a pushed row's weights is added to that row's gradient.
struct SGD {
  double lr = 1e-3, weight_decay = 0;
};
struct Adagrad {
  double lr = 1e-2, lr_decay = 0, initial_accumulator_value = 0, eps = 1e-10, weight_decay = 0;
};
// Adagrad with one accumulator a row, which sums the mean of the squared gradient.
struct RowwiseAdagrad {
  double lr = 1e-2, lr_decay = 0, initial_accumulator_value = 0, eps = 1e-10, weight_decay = 0;
};
// PyTorch's SparseAdam, with one step count for the table.
struct Adam {
  double lr = 1e-3, beta1 = 0.9, beta2 = 0.999, eps = 1e-8, weight_decay = 0;
  // As AdamW: the weights are multiplied by 1 - lr * weight_decay, and the gradient stays as it is.
  bool decoupled_weight_decay = false;
};
// FTRL-Proximal.
struct Ftrl {
  double lr = 0.1, beta = 1, l1 = 0, l2 = 0;
};
using Optimizer = std::variant<SGD, Adagrad, RowwiseAdagrad, Adam, Ftrl>;

struct Normal {
  double mean = 0, std = 0.01;
};
struct Uniform {
  double low = -0.05, high = 0.05;
};
struct Zeros {};
using Initializer = std::variant<Normal, Uniform, Zeros>;

// How a table stores its weights. Pulls, pushes and the optimiser's state are always float32.
enum class WeightType : uint8_t { float32, bfloat16 };

struct TableOptions {
  int64_t dim = 0;
  Optimizer optimizer = {};
  // A new row depends only on this, the seed, the table's name and the key.
  Initializer init = {};
  int64_t seed = 0;
  // Makes the table dense: it has exactly the keys from 0 to rows - 1.
  std::optional<int64_t> rows = std::nullopt;
  // A key gets a row once this many pulls have held it. Until then its gradients are dropped.
  int64_t admit_after = 1;
  // For the whole table. Each server may use an equal share.
  std::optional<int64_t> max_bytes = std::nullopt;
  // With bfloat16, updates are rounded stochastically, by a function of the seed.
  WeightType weight_type = WeightType::float32;
};

// A row is evicted if it is older than `max_age` or was pulled fewer than `min_count` times.
struct Eviction {
  std::optional<int64_t> max_age = std::nullopt;    // In steps since it was pulled or pushed.
  std::optional<int64_t> min_count = std::nullopt;  // Of pulls that held its key.
};

// Called as bytes are written or read, on the first worker that has not closed. If it throws, the
// call fails.
using Progress = std::function<void(uint64_t done_bytes, uint64_t total_bytes)>;

// What a checkpoint holds beside its tables, such as the dense model: any bytes, by name.
using State = std::map<std::string, std::string>;

struct SaveOptions {
  // Adds only what has changed to the checkpoint that this job saved or loaded last.
  bool delta = false;
  Progress progress = nullptr;
  // Called on the first worker that has not closed; it must not use the job. Its result is
  // committed with the rows, and replaces all earlier state.
  std::function<State()> state = nullptr;
};

struct LoadOptions {
  // A declaration that departs from the checkpoint, before or after the load, throws MismatchError
  // instead of giving a warning.
  bool strict = false;
  Progress progress = nullptr;
  // Called on every worker before any table changes. If it throws on one, the load fails on all.
  std::function<void(const State&)> restore = nullptr;
};

class JobCore;
struct Transfer;
struct TableState;

// Rows that have been requested from the servers.
class PLAIT_API Prefetch {
 public:
  // As Table::pull(). In sync mode they are those of the last step completed before this call.
  Array wait() const;

 private:
  friend class Table;
  Prefetch(std::shared_ptr<JobCore> core, std::shared_ptr<Transfer> pull);

  std::shared_ptr<JobCore> core_;
  std::shared_ptr<Transfer> pull_;
};

// Gradients that have been checked and copied, but not sent. Dropping them changes nothing.
class PLAIT_API Gradients {
 public:
  // Multiplies them by `scale`, and sends them, once. In every mode they wait for this worker's
  // next step, and all that wait for a step make one update of their table.
  void send(float scale = 1) const;

 private:
  friend class Lookup;
  friend class Table;
  Gradients(std::shared_ptr<JobCore> core, std::shared_ptr<Transfer> push);

  std::shared_ptr<JobCore> core_;
  std::shared_ptr<Transfer> push_;
};

// A worker's handle to a table. Safe to use from any thread; a job's calls run one at a time.
class PLAIT_API Table {
 public:
  const std::string& name() const;
  size_t dim() const;
  std::optional<int64_t> rows() const;  // Of a dense table.
  WeightType weight_type() const;
  // The rows on all servers.
  size_t size() const;

  // A float32 array of shape [keys, dim] that owns its memory. Without `create` nothing is stored.
  Array pull(std::span<const Key> keys, bool create = true) const;
  Prefetch prefetch(std::span<const Key> keys, bool create = true) const;
  // Copies the gradients, `dim` for each key, and returns without waiting for the servers unless
  // they are far behind. Throws ArgumentError, having sent nothing, if one is not finite.
  void push(std::span<const Key> keys, std::span<const float> gradients) const;
  // Checks and copies like push(), and sends nothing yet.
  Gradients prepare(std::span<const Key> keys, std::span<const float> gradients) const;
  // These two act on this worker's gradients that wait for its next step: all of them in sync mode,
  // and else those from Gradients::send().
  void discard() const;
  void scale_gradients(double factor) const;

  // The rate that this worker declared or set last.
  double lr() const;
  // Applies to all workers' gradients: from the current step on in sync mode, else from now on.
  void set_lr(double lr) const;

  // Every worker that has not closed calls these three. evict() returns how many rows it removed.
  size_t evict(const Eviction& eviction) const;
  // The tensors "keys" and "weights" of a safetensors file.
  void export_safetensors(const std::filesystem::path& path, const Progress& progress = {}) const;
  // Sets the weights of the file's keys, and resets their optimiser state. Other rows stay.
  void import_safetensors(const std::filesystem::path& path, const Progress& progress = {}) const;

 private:
  friend class Collection;
  friend class Job;
  Table(std::shared_ptr<JobCore> core, std::shared_ptr<TableState> state);

  std::shared_ptr<JobCore> core_;
  std::shared_ptr<TableState> state_;
};

// This rank's part in a parameter-server job. Copies share it. When the last copy and the last of
// its tables are gone it closes, or aborts if an exception is unwinding the stack.
class PLAIT_API Job {
 public:
  // Every member of `group` calls it, with equal options. Ranks below are those of `group`. A
  // process that has joined to replace a server calls it too, on its context's world.
  explicit Job(const Group& group, const JobOptions& options = {});

  bool is_server() const;
  bool is_worker() const;
  bool is_idle() const { return !is_server() && !is_worker(); }
  bool is_first_worker() const { return is_worker() && index() == 0; }
  // Whether this server has joined in the place of a lost one.
  bool is_replacement() const;
  // Among the ranks of this role.
  int index() const;
  int num_servers() const { return static_cast<int>(server_ranks().size()); }
  int num_workers() const { return static_cast<int>(worker_ranks().size()); }
  int num_hosts() const;
  const std::vector<Rank>& server_ranks() const;
  const std::vector<Rank>& worker_ranks() const;
  // By rank: the IP address where the others reach its host (loopback if the job has only one),
  // and its process there.
  const std::vector<std::string>& addresses() const;
  const std::vector<int>& pids() const;
  // For collectives among the ranks of one role. Empty on the others.
  const std::optional<Group>& server_group() const;
  const std::optional<Group>& worker_group() const;

  // Answers the workers until all have closed. Returns at once on a rank that is idle or colocated.
  void serve() const;

  // Creates the table, or joins it. Throws MismatchError if it exists with other options.
  Table table(const std::string& name, const TableOptions& options) const;
  // All of the job's tables, loaded ones too. One that nobody declares has its saved options and
  // rate.
  std::map<std::string, Table> tables() const;
  // Ends this worker's step. Its later pulls see its earlier pushes.
  void step() const;
  // Table::discard() for all tables, as for a batch that is skipped.
  void discard() const;
  // For each table, the 2-norm of the gradient that the next step would apply. In sync mode that is
  // the mean over the workers, and all that have not closed call this. Else it is this worker's
  // own.
  std::vector<double> gradient_norms(std::span<const Table> tables) const;
  // For a worker: the fewest complete copies that any row has now.
  int copies() const;
  // For a worker: the indices of those that have neither closed nor been left out, ascending.
  std::vector<int> open_workers() const;
  // This worker's steps, counted on from those of the checkpoint that it loaded last.
  uint64_t steps() const;

  // How long this rank waits for a server or worker. At first the group's timeout.
  Seconds timeout() const;
  void set_timeout(Seconds timeout) const;

  // Every worker that has not closed calls these. `path` is a folder that all servers and
  // workers reach. A load with LoadOptions returns the saved state.
  void save(const std::filesystem::path& path, const SaveOptions& options = {}) const;
  void load(const std::filesystem::path& path, const Progress& progress = {}) const;
  template <typename = void>  // So that load(path, {}) means the one above.
  State load(const std::filesystem::path& path, const LoadOptions& options) const {
    return load_with(path, options);
  }

  // Waits for all servers, and for the workers that have not closed. A server that is in serve()
  // counts as having arrived.
  void barrier() const;
  // A worker leaves; in sync mode its pushes since the last step() are dropped. A server first
  // serves until all workers have closed.
  void close() const;
  // Ends the job at once: the other ranks' calls throw PeerError.
  void abort() const;

 private:
  State load_with(const std::filesystem::path& path, const LoadOptions& options) const;

  std::shared_ptr<JobCore> core_;
};

}  // namespace plait::ps
