#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/arithmetic.h"
#include "pipeline/plan.h"

namespace plait::pipeline {

// Releases what a message holds, and keeps its capacity for the next one.
inline void clear_message(Message& message) {
  message.arrays.clear();
  message.note.clear();
  message.object.reset();
}

// The state of one node of a pipeline's graph during a step, which is one run of the graph over all
// its micro-batches. A "firing" is one call of the node's action. An actor has no lock:
// ActorScheduler owns it, and between ActorScheduler::start() and finish() lends `firing` and the
// messages to the thread that runs the node.
struct alignas(kFalseSharingBytes) Actor {
  uint32_t id;
  const Plan::Node* node;
  uint32_t priority_index = 0;  // In Plan::Thread::nodes.
  // Whether each firing takes exactly one message from each input, which is the fast path.
  bool takes_one = node->every == 1 && node->kind != Plan::Kind::loop;

  Firing firing = {};
  std::vector<Message> inputs = {};
  std::vector<Message> outputs = {};

  // These three count this step's firings. For a loop node they count micro-batches.
  int64_t total = 0;
  int64_t started = 0;
  int64_t ended = 0;
  bool was_short = false;       // Driver sets it if the last firing took little time.
  bool awaits_handoff = false;  // It is blocked on an edge to or from another thread.
  // For a loop node: the outputs of micro-batches that left the loop before earlier ones did.
  std::map<int64_t, std::vector<Message>> reorder_buffer = {};

  // Runs the node's action and releases the inputs. Returns the text of any exception.
  std::optional<std::string> fire() {
    std::optional<std::string> thrown;
    try {
      node->action(firing);
    } catch (const std::exception& error) {
      thrown = error.what();
    } catch (...) {
      thrown = "an exception that is no std::exception";
    }
    for (Message& input : inputs) clear_message(input);
    return thrown;
  }
};

}  // namespace plait::pipeline
