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

// The unfinished instructions, and which of them may run. It knows no threads and runs no body.
// Only adding and describing instructions can throw: ending one works without memory.
class Graph {
 public:
  struct Limits {
    size_t width;  // Workers on one concurrent stream.
    size_t high_water;
    size_t low_water;
  };

  // The one to report among several.
  struct Failure {
    uint64_t serial = 0;
    Label name;
    std::string description;
    std::exception_ptr cause;  // Null if it was skipped.
    size_t failed_count = 0;
    size_t skipped_count = 0;

    InstructionError error() const;
  };

  explicit Graph(Limits limits) : limits_(limits) {}

  // Moves the bodies out of `instruction`. A `claim` makes it a call. If it throws,
  // `instruction` is untouched.
  void add(Instruction& instruction, const std::shared_ptr<StreamState>& stream, bool after_all,
           const Claim* claim);
  // Gives back the bodies of the instructions up to `last_serial`, which no thread has taken.
  void withdraw(std::span<Instruction> instructions, uint64_t last_serial) noexcept;
  // After reserve(), one add() of an instruction without reads and writes cannot throw, provided
  // that unreserve() comes right before it.
  void reserve();
  void unreserve() { --reserved_; }
  bool is_clear(const Claim& claim) const { return !all_spoiled_ && hazards_.is_clear(claim); }
  // Adds a call whose claim is clear to a concurrent stream, as already dispatched.
  Node& begin(const Label& name, const std::shared_ptr<StreamState>& stream, const Claim& claim);

  // `start` nodes that have become ready. The caller invokes them.
  bool has_direct() const { return !direct_.empty(); }
  Queue<Node> take_direct() { return std::exchange(direct_, {}); }

  // The stream whose turn it is to have `run` nodes taken, or null.
  const StreamState* next_runnable() const { return runnable_.front(); }
  // Fills `batch` from that stream, which is then held until release(). Returns how many.
  // A node may wait for an earlier one of the batch, so run them in order and stop at a failure.
  size_t take_batch(std::span<Node*> batch);
  // Undoes the taking of the last nodes of a batch, before the others are retired.
  void put_back(std::span<Node* const> nodes);

  // Ends a dispatched node. `error` is left holding what the caller should drop after unlocking.
  // Must be followed by release() or review() of its stream.
  void retire(Node& node, std::exception_ptr& error) noexcept;
  void release(StreamState& stream) {
    --stream.holders;
    review(stream);
  }
  // Acts on a change to `stream`, which this may destroy.
  void review(StreamState& stream);

  // Ends every node, for good. Those never dispatched are marked `skip` and go to take_direct().
  void abandon_all();

  size_t unfinished() const { return nodes_.size() - free_.size(); }
  // Whether nothing is unfinished, and no failure would skip a call.
  bool idle() const { return oldest_ == nullptr && !failure_; }
  uint64_t last_serial() const { return last_serial_; }
  // Whether all nodes up to `serial` have ended. If not, there will be news when they have.
  bool watch(uint64_t serial);
  // Whether a watched serial was reached, or a full stream got room, since the last call.
  bool take_news() { return std::exchange(news_, false); }
  // Whether an overtakable stream was taken, or got a node while held, since the last call.
  bool take_held_up() { return std::exchange(held_up_, false); }

  // Sums up the failures since forget_failures().
  std::optional<Failure> failure() const;
  // They no longer skip later instructions. Returns what the caller should drop after unlocking.
  std::optional<Failure> forget_failures();
  std::string stall_report() const;

 private:
  void add_free_node();
  Node& allocate();
  Node& append(const Label& name, const std::shared_ptr<StreamState>& stream);
  void enqueue(Node& node);
  void unlink(Node& node);
  void unblock(Node& node);
  void make_ready(Node& node);
  void dispatch_direct(Node& node);
  void record_failure(const Node& node, std::exception_ptr& error);
  void record_failed_call(const Node& node, std::exception_ptr& error);

  Node* oldest_ = nullptr;
  Node* newest_ = nullptr;
  std::vector<Node*> free_;  // Has room for all of nodes_.
  size_t reserved_ = 0;      // Of free_.
  Queue<Node> direct_;
  Queue<StreamState> runnable_;
  uint64_t last_serial_ = 0;
  uint64_t watched_ = UINT64_MAX;
  bool news_ = false;
  bool held_up_ = false;
  // There was no memory to note what a failure spoiled, so all memory counts as spoiled.
  bool all_spoiled_ = false;

  const Limits limits_;
  std::vector<std::unique_ptr<Node>> nodes_;
  alignas(kCacheLineBytes) Hazards hazards_;
  std::optional<Failure> failure_;
  std::vector<std::pair<Reported, Failure>> failed_calls_;
};

}  // namespace plait::detail
