#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ps/client/sharded_batch.h"
#include "ps/job_channel.h"
#include "ps/row_kernels.h"
#include "ps/shared_batches.h"

namespace plait::ps {

// A table as one worker knows it. The first three fields are immutable.
struct TableState {
  std::string name;
  uint64_t id;  // The hash of the name.
  TableSpec spec;
  std::atomic<double> lr;
  // Kept because a push mostly has the keys of the pull before it. Guarded like the Client.
  std::shared_ptr<const ShardedBatch> last_batch = nullptr;
};

// A posted receive for a server's ReplyHeader.
struct PendingReply {
  size_t server;
  Buffer buffer;
  Transfer transfer;
};

// A pull whose requests have been sent, and whose rows have not been collected yet.
struct Pull {
  // A posted receive for the rows of `count` distinct keys, from batch->distinct[first] on.
  struct PendingChunk {
    size_t server;
    size_t first;
    size_t count;
    Buffer rows;
    Transfer transfer;
  };

  std::shared_ptr<TableState> table;
  std::shared_ptr<const ShardedBatch> batch;
  // The Client's steps() and its count of invalidate_prefetches() when the pull began.
  uint64_t step;
  uint64_t epoch;
  std::vector<PendingChunk> chunks = {};
  std::vector<PendingReply> replies = {};
  bool taken = false;  // finish_pull() has been called.
};

// A worker's side of the parameter server's protocol: it sends requests, and blocks the calling
// thread until the replies come. Callers hold the job's call lock (in JobCore), which guards its
// state. Only steps() may be called without that lock.
class Client {
 public:
  // step() blocks while more than `window` steps are unacknowledged. `channel` and `kernels` must
  // outlive the Client.
  Client(const JobChannel& channel, const RowKernels& kernels, Mode mode, uint64_t window)
      : channel_(channel), kernels_(kernels), mode_(mode), window_(window) {}

  const JobChannel& channel() const { return channel_; }
  size_t servers() const { return channel_.servers.size(); }
  uint64_t steps() const { return steps_.load(); }
  void set_steps(uint64_t steps) { steps_ = steps; }

  // Returns `body(*this)`. `call` names the user's call in errors and warnings. If memory runs out
  // in the middle of an exchange, this worker and the servers disagree on what comes next, so the
  // job fails.
  template <typename Body>
  auto as_call(const char* call, Body&& body) {
    call_ = call;
    exchanging_ = false;
    try {
      return body(*this);
    } catch (const std::bad_alloc&) {
      if (exchanging_) channel_.give_up();
      throw;
    }
  }

  // Creates the table on all servers, or joins it if it exists.
  std::shared_ptr<TableState> declare(const std::string& name, const TableSpec& spec);
  // Sends the requests, without waiting for the rows. With `create`, new keys may get rows.
  Pull begin_pull(const std::shared_ptr<TableState>& table, std::span<const Key> keys, bool create);
  // Waits, and returns a row of weights for each key of the batch. Throws if called twice.
  Buffer finish_pull(Pull& pull);
  void push(TableState& table, std::span<const Key> keys, const float* gradients);
  // Overwrites rows. The keys must be distinct.
  void assign(TableState& table, std::span<const Key> keys, const float* weights);
  void set_lr(TableState& table, double lr);
  void step();
  void close();

  // These ask one server or all, wait for every reply, and then throw the first failure.
  Reply request_one(size_t server, const Request& request, Bytes arguments = {});
  std::vector<Reply> request_all(const Request& request, Bytes arguments = {});
  // The sum of all replies' values.
  uint64_t request_sum(const Request& request, Bytes arguments = {});

  // Waits until all workers that have not closed have called this with an equal `description`. The
  // first of them runs `lead`, and all return its value or throw its error.
  uint64_t run_jointly(const std::string& description, const std::function<uint64_t()>& lead);
  // Call this when something other than a step changes rows. finish_pull() then repeats any pull
  // that began earlier.
  void invalidate_prefetches() { ++epoch_; }

 private:
  static constexpr size_t kMaxPooledBytes = 128 << 20;

  // How long a reply may take.
  enum class Limit : uint8_t {
    usual,  // The job's timeout.
    // Slightly longer, for a reply that depends on other workers. A server knows which of them is
    // late, so it should time out first.
    after_servers,
    none,
  };
  struct Sent {
    size_t server;
    size_t size_bytes;
    Transfer transfer;
  };

  // Pulls and pushes, in client_rows.cc.
  std::shared_ptr<const ShardedBatch> split_batch(TableState& table,
                                                  std::span<const Key> keys) const;
  std::vector<BatchBuffer> pack(const TableState& table, const ShardedBatch& batch,
                                const float* values);
  void send_rows(Command command, const TableState& table, const ShardedBatch& batch,
                 const float* values);
  Buffer collect(Pull& pull);
  void refresh(const Pull& pull, float* rows);

  void send(size_t server, const Buffer& buffer, Tag tag);
  void send_request(size_t server, Request request, Bytes arguments = {});
  PendingReply expect_reply(size_t server, Tag tag = kReplyTag);
  PendingReply begin_request(size_t server, const Request& request, Bytes arguments = {});
  std::vector<Reply> await_replies(const std::vector<PendingReply>& all,
                                   Limit limit = Limit::usual);
  void await(const Transfer& transfer, size_t server, Limit limit = Limit::usual);
  void make_room(size_t size_bytes);

  const JobChannel& channel_;
  const RowKernels& kernels_;
  const Mode mode_;
  const uint64_t window_;
  const BufferPool buffers_{kMaxPooledBytes};
  SharedBatches shared_batches_{channel_, buffers_};
  std::deque<Sent> sent_;  // Messages that the servers may not have received yet, oldest first.
  size_t sent_bytes_ = 0;
  std::deque<std::vector<PendingReply>> open_steps_;  // The replies to each unacknowledged step.
  std::atomic<uint64_t> steps_{0};
  uint64_t epoch_ = 0;       // Counts the calls of invalidate_prefetches().
  const char* call_ = "";    // The user's current call.
  bool exchanging_ = false;  // The current call has begun to talk to the servers.
};

}  // namespace plait::ps
