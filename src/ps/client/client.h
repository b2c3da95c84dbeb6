#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "base/coroutine.h"
#include "base/trace.h"
#include "ps/client/requests.h"
#include "ps/client/sharded_batch.h"
#include "ps/row_kernels.h"

namespace plait::ps {

// A coroutine without a result.
using Task = Coroutine<std::monostate>;

// A table as one worker knows it. The first three fields are immutable.
struct TableState {
  std::string name;
  uint64_t id;  // The hash of the name.
  TableSpec spec;
  std::atomic<double> lr;
  // Kept because a push mostly has the keys of the pull before it. Guarded like the Client.
  std::shared_ptr<const ShardedBatch> last_batch = nullptr;
};

// One table's keys in a pull or a push.
struct TableBatch {
  std::shared_ptr<TableState> table;
  std::shared_ptr<const ShardedBatch> keys;
  bool create = false;  // Whether a pull may add rows.
};

// Where the rows of `count` distinct keys of a TableBatch travel, from keys->distinct[first] on.
struct Piece {
  size_t batch;
  size_t first;
  size_t count;
  size_t exchange;
  size_t part;
  float* values = nullptr;  // Valid while the exchange is.
};

// The requests of one pull or push of any number of tables. `pieces` are ordered by their batch.
struct Transfer {
  std::vector<TableBatch> batches;
  std::vector<std::shared_ptr<Exchange>> exchanges = {};
  std::vector<Piece> pieces = {};
  // For a pull: the Client's steps() and its count of invalidate_prefetches() when it began.
  uint64_t step = 0;
  uint64_t epoch = 0;
  bool used = false;  // finish_pull() or send() has been called.
};

// A worker's side of the parameter server's protocol. It never blocks: a call that waits is a
// coroutine, which its owner polls, with poll() in between. One coroutine may run at a time, and
// borrows the arguments that it takes by reference. All of it belongs to one thread at a time; only
// steps() may be called from another.
class Client {
 public:
  // Borrows `network`, `memory`, `kernels` and `trace`, which may be null.
  Client(Network& network, SharedMemory& memory, std::shared_ptr<const ShardMap> map,
         const RowKernels& kernels, Trace* trace = nullptr, const ClientTuning& tuning = {});

  Requests& requests() { return requests_; }
  const BufferPool& buffers() const { return buffers_; }
  Trace* trace() const { return trace_; }
  size_t partitions() const { return requests_.peers().map().partitions(); }
  uint64_t steps() const { return steps_.load(); }
  void set_steps(uint64_t steps) { steps_ = steps; }
  void poll() { requests_.poll(); }

  // How long a reply may take.
  enum class Timeout : uint8_t {
    usual,  // The job's timeout.
    // Slightly longer, for a reply that depends on other workers. A server knows which of them is
    // late, so it should time out first.
    after_servers,
    none,
  };
  // What the running coroutine waits for.
  struct Awaited {
    size_t partition = 0;
    Timeout timeout = Timeout::usual;
  };
  const Awaited& awaited() const { return awaited_; }

  // Creates the table on all servers, or joins it if it exists.
  Coroutine<std::shared_ptr<TableState>> declare(std::string name, TableSpec spec);
  Task set_lr(TableState& table, double lr);
  Task step();
  Task close();

  // Pulls and pushes, in client_rows.cc.

  // Throws ArgumentError for keys that the table cannot have.
  std::shared_ptr<const ShardedBatch> split_batch(TableState& table,
                                                  std::span<const Key> keys) const;
  // Sends the requests, without waiting for the rows.
  Coroutine<Transfer> begin_pull(std::vector<TableBatch> batches);
  // Calls `take` for each piece, in order, as soon as its rows are there. Throws if called twice.
  Task finish_pull(Transfer& pull, std::function<void(const Piece&)> take);
  // For a pull of one batch: a row of weights for each of its keys.
  Coroutine<Buffer> finish_pull(Transfer& pull);
  // Makes the requests and writes their keys. The caller writes each piece's values.
  Transfer prepare_push(std::vector<TableBatch> batches);
  // Has a row of `values` for each key, and sums those of a repeated key in their order. Throws
  // ArgumentError unless all results are finite.
  Transfer prepare_push(const std::shared_ptr<TableState>& table, std::span<const Key> keys,
                        const float* values);
  // Outside sync mode, gradients that are `held` wait for this worker's step. Throws if called
  // twice.
  Task send(Transfer& push, bool held, float scale = 1);
  // Overwrites rows. The keys must be distinct.
  Task assign(std::shared_ptr<TableState> table, std::span<const Key> keys, const float* weights);
  // Call this when something other than a step changes rows. finish_pull() then repeats any pull
  // that began earlier.
  void invalidate_prefetches() { ++epoch_; }

  // Sends a request that has no reply to all partitions.
  Task tell_all(Request request);
  // These ask one partition or all, wait for every reply, and then throw the first failure.
  Coroutine<Reply> request_one(size_t partition, Request request, Bytes arguments = {});
  Coroutine<std::vector<Reply>> request_all(Request request, Bytes arguments = {});
  // The sum of all replies' values.
  Coroutine<uint64_t> request_sum(Request request, Bytes arguments = {});

  // Waits until all open workers have called this with an equal `description`. The first of them
  // runs `lead`, if any, and all return its reply or throw its error.
  using Lead = std::function<Coroutine<Reply>()>;
  Coroutine<Reply> run_jointly(std::string description, Lead lead);
  // Runs `lead` again if it throws an Error after a server was lost meanwhile. For work that relies
  // on one replica throughout.
  Coroutine<Reply> repeat_after_failover(Lead lead);

 private:
  using Exchanges = std::vector<std::shared_ptr<Exchange>>;

  std::shared_ptr<Exchange> submit(size_t partition, const Request& request,
                                   const Buffer& body = {});
  template <typename Condition>
  auto wait(size_t partition, Timeout timeout, Condition condition) {
    awaited_ = {partition, timeout};
    return Until(condition);
  }
  Coroutine<std::vector<Reply>> await_replies(Exchanges all, Timeout timeout = Timeout::usual);
  Task make_room(size_t size_bytes);
  Task end_joint_operation(Reply outcome, bool is_barrier);

  Transfer plan(std::vector<TableBatch> batches, Command command);
  Task collect(Transfer& pull, std::function<void(const Piece&)> take);
  Coroutine<std::vector<std::vector<std::byte>>> find_changed(const Transfer& pull);
  Task refresh(Transfer& pull);

  const RowKernels& kernels_;
  Trace* const trace_;
  const ClientTuning tuning_;
  const BufferPool buffers_;
  Requests requests_;
  Awaited awaited_;
  std::deque<Exchanges> open_steps_;  // The requests of each unacknowledged step.
  std::atomic<uint64_t> steps_{0};
  uint64_t epoch_ = 0;  // Counts the calls of invalidate_prefetches().
  uint64_t joint_ = 0;  // The number of the joint operation that this worker leads, or 0.
};

}  // namespace plait::ps
