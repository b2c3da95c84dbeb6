#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/hazards.h"
#include "engine/node.h"
#include "plait/engine.h"

namespace plait::detail {

// The engine's unfinished instructions, their dependencies, and which of them may run. It starts no
// threads and runs no bodies. Callers hold the scheduler's lock, which guards it. Only adding and
// describing instructions can throw: ending one works without memory.
//
// A "call" is the node of a call on a group, such as a collective. A `run` node goes to a worker
// thread, and a `start` node is invoked by the thread that makes it ready. A node's "serial" is its
// number in the order of submission. Memory is "poisoned" if its writer failed or was skipped;
// instructions that touch it are skipped too.
class DependencyGraph {
 public:
  struct Limits {
    size_t width;  // The most workers on one concurrent stream.
    // A stream is full once it has `high_water` unfinished nodes, until it is down to `low_water`.
    size_t high_water;
    size_t low_water;
  };

  // The one failure to report, and how many instructions failed or were skipped in all.
  struct FailureSummary {
    uint64_t serial = 0;
    Label name;
    std::string description;
    std::exception_ptr cause;  // Null if it was skipped.
    size_t failed_count = 0;
    size_t skipped_count = 0;

    InstructionError error() const;
  };

  explicit DependencyGraph(Limits limits) : limits_(limits) {}

  // Adds a node, and moves the bodies out of `instruction`. With `accesses` the node is a call.
  // With `after_all` it waits for all earlier nodes. If add() throws, `instruction` is untouched.
  void add(Instruction& instruction, const std::shared_ptr<StreamState>& stream, bool after_all,
           const CallAccesses* accesses);
  // Undoes the add() of `instructions`, the last of which got `last_serial`. Their bodies are moved
  // back, and their nodes stay as no-ops. No thread may have taken them.
  void withdraw(std::span<Instruction> instructions, uint64_t last_serial) noexcept;
  // After reserve(), one add() of an instruction without reads and writes cannot throw, provided
  // that unreserve() comes right before it.
  void reserve();
  void unreserve() { --reserved_; }
  // Whether a call with these accesses would neither wait nor be skipped.
  bool is_clear(const CallAccesses& accesses) const {
    return !all_poisoned_ && hazards_.is_clear(accesses);
  }
  // Adds a call as already running. is_clear(accesses) must hold. The calling thread must have
  // entered an ordered stream, which the call then holds in its place.
  Node& begin(const Label& name, const std::shared_ptr<StreamState>& stream,
              const CallAccesses& accesses);

  // `start` nodes that have become ready. The caller invokes them.
  bool has_ready_starts() const { return !ready_starts_.empty(); }
  IntrusiveQueue<Node> take_ready_starts() { return std::exchange(ready_starts_, {}); }

  // The stream whose turn it is to have `run` nodes taken, or null.
  const StreamState* next_runnable() const { return runnable_.front(); }
  // Fills `batch` from that stream, which must not be null and is then held until release().
  // Returns the number of nodes taken.
  // A node may wait for an earlier one of the batch, so run them in order and stop at a failure.
  size_t take_batch(std::span<Node*> batch);
  // Returns the last nodes of a batch to their stream. Call it before the others are retired.
  void put_back(std::span<Node* const> nodes);

  // Ends a dispatched node, which has failed if `error` is set. Afterwards `error` may hold an
  // exception, which the caller must destroy only after unlocking. Must be followed by release() or
  // update_stream() of the node's stream.
  void retire(Node& node, std::exception_ptr& error) noexcept;
  void release(StreamState& stream) {
    --stream.holders;
    update_stream(stream);
  }
  // Acts on a change to `stream`: resets `full` if it has room again, and dispatches or queues its
  // next node. It may destroy `stream`, if that has no nodes or handles left.
  void update_stream(StreamState& stream);

  // Ends every node, for a shutdown. Those never dispatched are marked `skip` and go to
  // take_ready_starts().
  void abandon_all();

  size_t unfinished() const { return nodes_.size() - free_.size(); }
  // Whether nothing is unfinished, and no failure would skip a call.
  bool idle() const { return oldest_ == nullptr && !failure_; }
  uint64_t last_serial() const { return last_serial_; }
  // Whether all nodes up to `serial` have ended. If not, take_progress() will tell when they have.
  bool check_ended(uint64_t serial);
  // Whether an awaited serial was reached, or a full stream got room, since the last call.
  bool take_progress() { return std::exchange(progressed_, false); }
  // Whether, since the last call, a stream of callbacks was taken by a worker or got a node while
  // taken. The watcher thread (workers.h) must then check whether a callback blocks.
  bool take_callback_activity() { return std::exchange(callback_activity_, false); }

  // Sums up the failures since forget_failures().
  std::optional<FailureSummary> failure() const;
  // Past failures no longer skip later instructions. The caller must destroy the result only after
  // unlocking, since it holds a user's exception.
  std::optional<FailureSummary> forget_failures();
  std::string stall_report() const;

 private:
  void add_free_node();
  Node& allocate();
  Node& append(const Label& name, const std::shared_ptr<StreamState>& stream);
  void enqueue(Node& node);
  void unlink(Node& node);
  void unblock(Node& node);
  void make_ready(Node& node);
  void dispatch_start(Node& node);
  void record_failure(const Node& node, std::exception_ptr& error);
  void record_failed_call(const Node& node, std::exception_ptr& error);

  Node* oldest_ = nullptr;
  Node* newest_ = nullptr;
  std::vector<Node*> free_;  // Has room for all of nodes_.
  size_t reserved_ = 0;      // How many of free_ reserve() has set aside.
  IntrusiveQueue<Node> ready_starts_;
  IntrusiveQueue<StreamState> runnable_;  // Streams with a `run` node that is ready.
  uint64_t last_serial_ = 0;
  uint64_t awaited_serial_ = UINT64_MAX;
  bool progressed_ = false;
  bool callback_activity_ = false;
  // There was no memory to record what a failure poisoned, so all memory counts as poisoned.
  bool all_poisoned_ = false;

  const Limits limits_;
  std::vector<std::unique_ptr<Node>> nodes_;
  alignas(kCacheLineBytes) Hazards hazards_;
  std::optional<FailureSummary> failure_;  // Of all but the failed calls.
  // Kept apart, since each stops counting once the program has seen its error.
  std::vector<std::pair<ReportedFlag, FailureSummary>> failed_calls_;
};

}  // namespace plait::detail
