#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/trace.h"
#include "ps/server/gradient_sum.h"
#include "ps/shard_map.h"
#include "ps/store/store.h"

namespace plait::ps {

// One replica's state of one partition: its tables, and each worker's steps and waiting gradients.
// It executes the partition's log. The same entries give the same state on every replica, whatever
// the timing. It belongs to the Server's thread, so there is no lock.
class StateMachine {
 public:
  class Output {
   public:
    virtual ~Output() = default;
    // Whether this replica is the one that replies.
    virtual bool is_tail() const = 0;
    virtual void send_to_worker(Header header, const Buffer& body) = 0;
  };

  struct Entry {
    Header header;
    Buffer body = {};
    std::optional<Buffer> destination = std::nullopt;  // For a pull's rows, in the worker's memory.
  };

  // A worker that waits for others.
  struct Wait {
    size_t worker;
    std::string call;
    std::vector<size_t> late;  // The workers that it waits for.
    uint64_t progress;         // Changes when the wait's timeout should start anew.
  };

  // Borrows `output`, `buffers` and `trace`, which may be null.
  StateMachine(Output& output, const ShardContext& context, const ShardMap& map,
               const BufferPool& buffers, Trace* trace);

  // Whether the worker has sent this request before.
  bool is_repeat(const Header& request) const;
  // Returns the reply of an entry that has failed. Later replicas get that in place of the request.
  std::optional<Reply> execute(const Entry& entry);

  // In sync mode a step's update is deferred, so that it overlaps the workers' computing.
  bool has_deferred() const { return !deferred_shards_.empty(); }
  void apply_deferred(size_t max_bytes);
  void apply_all_deferred();

  Store& store() { return store_; }
  bool is_open(size_t worker) const { return workers_[worker].state == WorkerState::open; }
  bool is_left_out(size_t worker) const { return workers_[worker].state == WorkerState::left_out; }
  // From the leader's first request here until the end of its joint operation.
  bool is_led() const { return led_by_.has_value(); }
  uint64_t barriers() const { return barriers_; }
  std::optional<Wait> wait() const;

  // All but the rows, in state_machine_snapshot.cc. Neither may be called while is_led(). restore()
  // keeps the rows that are there.
  void write_snapshot(Writer& writer);
  void restore(Reader& reader);

 private:
  enum class WorkerState : uint8_t { open, closed, left_out };
  struct JointCall {
    uint64_t id;
    std::string description;
  };
  struct Worker {
    WorkerState state = WorkerState::open;
    uint64_t last_id = 0;
    uint32_t attempt = 0;
    uint64_t steps = 0;                    // How many it has ended.
    UpdateParams update = {};              // Of the push that is being applied, outside sync mode.
    std::deque<uint64_t> open_steps = {};  // The ids of the steps that are not acknowledged.
    // By table: what waits for the step.
    std::map<uint64_t, double> rates = {};
    std::map<uint64_t, GradientSum> gradients = {};
    std::optional<JointCall> joint_call = std::nullopt;
    // A push has no reply, so its failure goes with the next reply to a step or a close.
    std::optional<Failure> unreported = std::nullopt;
    // By id, the replies that a repeat must get again. Kept only where there are replicas.
    std::map<uint64_t, Reply> replies = {};
  };

  // Requests, in state_machine.cc.
  std::optional<Reply> execute_new(Worker& worker, const Entry& entry);
  void repeat(Worker& worker, const Entry& entry);
  bool note_leaders_request(const Header& header);
  Reply read(const Worker& worker, const Entry& entry);
  void pull(Worker& worker, const Entry& entry, bool is_repeat);
  void push(Worker& worker, const Entry& entry);
  Reply find_changed(const Entry& entry);
  Header header_for(const Worker& worker, MessageType type, uint64_t id) const;
  void send_reply(const Worker& worker, uint64_t id, const Reply& reply);
  void reply(Worker& worker, uint64_t id, const Reply& reply);

  // Steps and joint operations, in state_machine_steps.cc.
  void end_step(Worker& worker, uint64_t id);
  void advance_steps();
  void apply_step();
  void apply_sum(uint64_t table, GradientSum sum, double scale, std::span<Worker> owners);
  Reply measure(const Worker& asker, Bytes tables);
  void acknowledge_steps(Worker& worker, uint64_t up_to);
  void remove(Worker& worker, WorkerState state);
  void leave_out(size_t index, Bytes cause);
  void begin_joint_operation_if_ready();
  void end_leading();
  void release_followers(const Reply& outcome);
  bool blocked_in_step(const Worker& worker) const;
  size_t index_of(const Worker& worker) const { return &worker - workers_.data(); }

  Output& output_;
  const Policy policy_;
  const std::vector<Rank> worker_ranks_;
  const BufferPool& buffers_;
  Trace* const trace_;
  Store store_;
  std::vector<Worker> workers_;
  std::vector<Shard*> deferred_shards_;  // Those that have not yet applied all of the last step.
  // Steps completed in this job. The store's count differs from it after a load.
  uint64_t completed_steps_ = 0;
  uint64_t barriers_ = 0;
  uint64_t joint_ = 0;              // The number of the latest joint operation.
  std::optional<uint32_t> leader_;  // On partition 0: whom the others wait for.
  std::optional<uint32_t> led_by_;
  uint64_t joint_progress_ = 0;  // Counts the leaders' requests, and the waits that have ended.
};

}  // namespace plait::ps
