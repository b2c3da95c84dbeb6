#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "ps/client/requests.h"
#include "ps/net/link.h"
#include "ps/server/replica.h"
#include "simulator/job.h"

// What a seed draws for a parameter-server job, and what the workers saw when they ran it.
//
// The workers go through "rounds". In each, every worker makes its own calls, and then all make the
// same one, such as step() or save().
//
// Table 0 is the "ledger". It has a column for each worker and round, and SGD with a rate of 1 adds
// whole numbers to it. So its rows show how often each push has counted, in any mode.

namespace plait::sim::tables {

using ps::Key;

inline constexpr size_t kMaxWorkers = 3;
inline constexpr size_t kLedger = 0;
inline constexpr const char* kFolder = "/run/checkpoint";

// For each worker, a number of rounds.
using RoundCounts = std::array<size_t, kMaxWorkers>;

struct TablePlan {
  std::string name;
  ps::TableSpec spec;
  Key keys;  // Its keys are below this.
};

struct Batch {
  size_t table;
  std::vector<Key> keys = {};  // Distinct.
  bool create = false;
  std::vector<float> seen = {};  // A pull's rows.
};

// A call that one worker makes by itself.
struct Call {
  enum class Kind : uint8_t {
    pull,
    prefetch,
    finish_prefetch,  // The oldest.
    push,
    discard,
    discard_all,
    scale,
    set_lr,
    compute,
  };

  Kind kind;
  std::vector<Batch> batches = {};
  uint64_t seed = 0;  // Of a push's gradients.
  bool held = false;
  double number = 0;  // A factor, a rate or microseconds.

  // For a pull or a prefetch.
  std::optional<size_t> finished_in = std::nullopt;  // The round in which it gave rows or an error.
  bool was_refused = false;
  RoundCounts acknowledged = {};  // When it began.
};

// What the call that ends a round has returned to one worker.
struct Result {
  std::string error;
  uint64_t value = 0;  // The rows evicted, or the round whose save was loaded.
  double square = 0;   // The squared norm that was measured.
};

struct Round {
  enum class End : uint8_t { step, barrier, measure, evict, save, delta, load };

  bool saves() const { return end == End::save || end == End::delta; }
  // What any worker has got.
  const Result* result() const;

  End end = End::step;
  size_t table = 0;  // To measure or evict.
  uint64_t max_age = 0, min_count = 0;
  std::array<std::vector<Call>, kMaxWorkers> calls = {};
  std::array<std::optional<Result>, kMaxWorkers> results = {};
};

struct WorkerPlan {
  // After its calls of this round it closes. All who stay to the end close after the last round.
  size_t closes_in = 0;

  size_t round = 0;         // The one that it is in.
  size_t acknowledged = 0;  // The leading rounds whose pushes the servers have acknowledged.
  bool has_closed = false;
};

struct Script {
  explicit Script(uint64_t seed);

  std::string describe() const;
  bool is_sync() const { return policy.mode == ps::Mode::sync; }
  size_t ledger_column(size_t worker, size_t round) const {
    return round * workers.size() + worker;
  }
  // Writes the gradient that `push` has for one key.
  void gradient(const Call& push, size_t table, Key key, size_t worker, size_t round,
                float* values) const;
  static float ledger_amount(const Call& push, Key key);

  JobOptions job;  // Its ranks are the nodes, and then the spares.
  size_t nodes = 0;
  std::vector<ps::NodeId> server_nodes;
  std::vector<ps::NodeId> worker_nodes;
  ps::Policy policy;
  ps::ClientTuning client_tuning;
  ps::ServerTuning server_tuning;
  ps::Link::Options link;
  int turns = 1;              // How often a process may poll its roles before it reads the network.
  bool awaits_fills = false;  // Whether the workers wait for all fills before the last round ends.

  std::vector<TablePlan> tables;
  std::vector<Round> rounds;  // The last ends with a barrier.
  std::vector<WorkerPlan> workers;
  // Where a worker can go on without another: the slowest's round when the network was first cut.
  std::optional<size_t> split_in;

 private:
  void draw_layout(Random& random);
  void draw_tuning(Random& random);
  void draw_table(Random& random);
  void draw_end(Random& random, Round& round, bool has_saved) const;
  void draw_calls(Random& random, size_t worker);
  Batch draw_batch(Random& random, size_t table) const;

  int joint_odds_ = 1;  // The lower, the more rounds end with a joint operation.
  int limit_odds_ = 1;  // The lower, the more tables have a memory limit.
};

}  // namespace plait::sim::tables
