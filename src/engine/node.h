#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/arithmetic.h"
#include "base/clock.h"
#include "base/queue.h"
#include "engine/claim.h"
#include "plait/instruction.h"

// What the scheduler keeps for instructions and streams. Its lock guards all of it, except where
// a comment says otherwise.

namespace plait::detail {

struct Dependant {
  Node* node = nullptr;
  bool uses_result = false;  // False if it only overwrites what the other reads.
};

// A submitted instruction. Nodes are reused, and freed only with their scheduler. The first cache
// line is all that scheduling usually touches.
struct alignas(kCacheLineBytes) Node {
  uint64_t serial = 0;  // Counts submissions from 1. It is 0 once the instruction has ended.
  Node* older = nullptr;
  Node* newer = nullptr;
  Node* next = nullptr;
  StreamState* stream = nullptr;
  Dependant first_dependant;
  uint32_t blockers = 0;   // Unfinished accesses that it waits for, plus 1 while `after_all`.
  bool direct = false;     // The body is `start`.
  bool after_all = false;  // It waits to become the oldest.
  bool skip = false;
  bool dispatched = false;

  // These belong to the thread that the node is dispatched to.
  InlineFunction<> run;
  InlineFunction<Done> start;
  InlineFunction<> skipped;

  Label name;
  std::vector<Dependant> more_dependants;
  Reported reported;  // Null unless it is a call.
  Time started;       // Of a `start` body, while the trace is on.

  bool is_call() const { return reported != nullptr; }

  template <typename Visit>
  void for_each_dependant(Visit visit) const {
    if (first_dependant.node == nullptr) return;
    visit(first_dependant);
    for (const Dependant& dependant : more_dependants) visit(dependant);
  }
};

struct StreamState {
  static constexpr uint32_t kEntered = 1;
  static constexpr uint32_t kInUse = 2;  // `unfinished` is not 0.

  // Constant.
  std::shared_ptr<Scheduler> scheduler;
  std::string name;
  bool ordered = true;
  bool overtakable = false;  // Its bodies are callbacks, and may be Overtakable.

  // Needs no lock. Clearing a bit releases the stream's work, and try_enter() acquires it.
  std::atomic<uint32_t> status{0};

  std::shared_ptr<StreamState> self;  // Set while kInUse.
  // Nodes not yet dispatched: all of an ordered stream's, the ready ones of a concurrent one.
  Queue<Node> queue;
  StreamState* next = nullptr;
  size_t unfinished = 0;
  size_t holders = 0;      // Workers that have a batch of it, or an ordered stream's open `start`.
  size_t batch_limit = 1;  // Grows while its bodies prove small.
  bool runnable = false;   // It is in the scheduler's queue for workers.
  bool full = false;       // It reached the high water mark and has not sunk to the low one.
};

}  // namespace plait::detail
