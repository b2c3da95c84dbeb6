#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/arithmetic.h"
#include "base/clock.h"
#include "base/intrusive_queue.h"
#include "engine/call_accesses.h"
#include "plait/instruction.h"

// The engine's records of submitted instructions (Node) and of streams (StreamState). Their
// users hold the scheduler's lock, which guards them, except where a comment says otherwise.

namespace plait::detail {

// An edge of the dependency graph, to a later node that waits for this one.
struct Dependant {
  Node* node = nullptr;
  bool uses_result = false;  // False if the later node only overwrites what this one reads.
};

// A submitted instruction, as a vertex of the dependency graph. Nodes are reused, and freed only
// with their scheduler. The first cache line is all that scheduling usually touches.
struct alignas(kCacheLineBytes) Node {
  uint64_t serial = 0;    // Counts submissions from 1. It is 0 once the instruction has ended.
  Node* older = nullptr;  // These two link all unfinished nodes, in the order of submission.
  Node* newer = nullptr;
  Node* next = nullptr;  // For an IntrusiveQueue.
  StreamState* stream = nullptr;
  Dependant first_dependant;
  uint32_t blockers = 0;    // Edges from unfinished nodes, plus 1 while `after_all`.
  bool has_start = false;   // The body is `start`, not `run`.
  bool after_all = false;   // It waits until it is the oldest unfinished node.
  bool skip = false;        // A failure or a shutdown keeps its body from running.
  bool dispatched = false;  // It has been handed to a thread.

  // The bodies; see Instruction. They belong to the thread that the node is dispatched to.
  InlineFunction<> run;
  InlineFunction<Done> start;
  InlineFunction<> skipped;

  Label name;
  std::vector<Dependant> more_dependants;
  ReportedFlag reported;  // Null unless the node is a call on a group.
  Time started;           // When the `start` body was invoked. Set only while the trace is on.

  bool is_call() const { return reported != nullptr; }

  template <typename Visit>
  void for_each_dependant(Visit visit) const {
    if (first_dependant.node == nullptr) return;
    visit(first_dependant);
    for (const Dependant& dependant : more_dependants) visit(dependant);
  }
};

// What the Stream handles of one stream share.
struct StreamState {
  // The bits of `status`.
  static constexpr uint32_t kEntered = 1;  // A thread is between try_enter() and leave().
  static constexpr uint32_t kInUse = 2;    // `unfinished` is not 0.

  // Constant.
  std::shared_ptr<Scheduler> scheduler;
  std::string name;
  bool ordered = true;
  bool overtakable = false;  // Its bodies are callbacks, and may be Overtakable (workers.h).

  // Needs no lock. Clearing a bit publishes the writes of the stream's work to the next
  // try_enter().
  std::atomic<uint32_t> status{0};

  std::shared_ptr<StreamState> self;  // Keeps the stream alive while kInUse is set.
  // Nodes not yet dispatched: all of an ordered stream's, the ready ones of a concurrent one.
  IntrusiveQueue<Node> queue;
  StreamState* next = nullptr;  // For an IntrusiveQueue.
  size_t unfinished = 0;
  // Workers that have a batch of its nodes. On an ordered stream an unfinished `start` counts too.
  size_t holders = 0;
  size_t batch_limit = 1;  // The most nodes in a batch. Grows while its bodies prove short.
  bool runnable = false;   // It is in the scheduler's queue for workers.
  bool full = false;       // It reached the high water mark and has not sunk to the low one.
};

}  // namespace plait::detail
