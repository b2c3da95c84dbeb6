#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ps/job_channel.h"
#include "ps/server/gradient_sum.h"
#include "ps/store/store.h"

namespace plait::ps {

// One parameter server. It executes the workers' requests on its Store, and coordinates their
// training steps and joint operations, the calls that all open (not closed) workers must make (see
// protocol.h). All state belongs to the one thread that is in run(), so there is no lock; only
// set_caller_state() may be called from another thread.
//
// The workers take turns, one chunk of rows at a time, and the server never blocks on a single one.
// A worker's next request is received only once its last is done, so a slow server holds workers
// back instead of queueing their requests.
class Server {
 public:
  // What the user's thread does while the server runs.
  enum class CallerState : uint8_t {
    serving,    // It is the thread in run().
    working,    // It runs the user's program, and the server has a thread of its own.
    closing,    // It waits for the server's thread to end.
    destroyed,  // It is destroying the job, so the server's thread must end at once.
  };

  // `staleness` is how many unacknowledged steps a worker may have without blocking. It is 0 in
  // sync mode, and absent in async mode. `channel` must outlive the Server.
  Server(const JobChannel& channel, const ShardContext& context, Mode mode,
         std::optional<uint64_t> staleness);

  void set_caller_state(CallerState state) { caller_state_ = state; }

  // Blocks and serves. Returns true at the end of a barrier if `until_barrier`, and false once all
  // workers have closed. If it throws, the job has failed.
  bool run(bool until_barrier);

 private:
  static constexpr size_t kMaxPooledBytes = 16 << 20;

  enum class Phase : uint8_t {
    awaiting_request,
    awaiting_arguments,
    pulling,       // Sending the chunks of a pull.
    pushing,       // Receiving the chunks of a push or an assign.
    pushing_lent,  // Reading such chunks from the worker's memory.
    closing,       // Waiting for earlier sends to end, before the reply to `close`.
    closed
  };

  struct PostedReceive {
    Buffer buffer;
    Transfer transfer;
  };
  // What the server keeps for each worker.
  struct WorkerState {
    MemberIndex member;
    ProcessId rank;
    Phase phase = Phase::awaiting_request;
    std::deque<PostedReceive> incoming;
    std::deque<Transfer> outgoing;

    // The current request.
    Request request{};
    Buffer arguments;
    std::optional<Buffer> lent;  // The worker's memory that holds the rows, if they are not sent.
    Shard* shard = nullptr;
    Chunking chunking;
    size_t chunks_done = 0;
    size_t refused = 0;   // New keys that found no room under the table's memory limit.
    UpdateParams update;  // For a push that is applied at once, outside sync mode.

    uint64_t steps = 0;  // How many the worker has ended.
    uint64_t acknowledged_steps = 0;
    // In sync mode, what the worker has pushed and set since the last applied step, by table.
    std::map<uint64_t, GradientSum> gradients;
    std::map<uint64_t, double> rates;
    std::optional<std::string> joint_operation;  // Describes the one that the worker is in.
    // A push has no reply, so its failure goes with the next reply to a step or a close.
    std::optional<Failure> unreported;
  };

  // One worker's requests, in server.cc.
  void serve(bool until_barrier);
  bool can_advance(const WorkerState& worker) const;
  void advance(WorkerState& worker);
  void on_request(WorkerState& worker);
  void execute(WorkerState& worker);
  void begin_pull(WorkerState& worker);
  void send_rows(WorkerState& worker);
  void begin_push(WorkerState& worker);
  void on_chunk(WorkerState& worker, Buffer memory);
  void end_request(WorkerState& worker);
  void close_worker(WorkerState& worker);
  void post_receive(WorkerState& worker, size_t size_bytes, Tag tag);
  void reply(WorkerState& worker, const ReplyHeader& header, Tag tag = kReplyTag);

  // Steps and joint operations, in server_steps.cc.
  void advance_steps();
  void apply_step();
  void apply_deferred(size_t max_bytes);
  void apply_all_deferred();
  void acknowledge_steps(WorkerState& worker, uint64_t up_to);
  void begin_joint_operation_if_ready();
  void end_joint_operation(const ReplyHeader& outcome);
  bool blocked_in_step(const WorkerState& worker) const;

  // The server's waits, for timeouts, warnings and `plait status`, in server_waits.cc.
  bool report_workers_wait();
  void report_idle_wait();
  std::vector<Rank> awaited_by(const WorkerState& waiter) const;
  void end_wait(const WorkerState& worker);

  const JobChannel& channel_;
  const Mode mode_;
  const std::optional<uint64_t> staleness_;
  const BufferPool buffers_{kMaxPooledBytes};
  Store store_;
  std::vector<WorkerState> workers_;
  std::vector<Shard*> deferred_shards_;  // Those that have not yet applied all of the last step.
  uint64_t slowest_steps_ = 0;           // The fewest steps that an open worker has made.
  // Steps completed in this job. The store's count differs from it after a load.
  uint64_t completed_steps_ = 0;
  WorkerState* leader_ = nullptr;  // Of the joint operation that is under way.
  bool barrier_ended_ = false;

  std::atomic<CallerState> caller_state_{CallerState::serving};
  // Workers that wait for other workers are released together, so only one such wait is registered:
  // that of `watched_`.
  const WorkerState* watched_ = nullptr;
  std::optional<BlockingWait> workers_wait_;
  std::optional<BlockingWait> idle_wait_;  // Exists while no worker requests or waits for anything.
};

}  // namespace plait::ps
