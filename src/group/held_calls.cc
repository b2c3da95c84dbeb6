// Queues of sends, receives and keyed calls (collectives matched by a key) that wait for the
// engine's instructions on their arrays. A call is posted (passed on, to be matched) once it and
// all before it in its queue are ready. Callers hold the event loop's lock, which guards the
// queues.

#include "group/held_calls.h"

#include <utility>

#include "group/stalled_call.h"

namespace plait {

std::shared_ptr<HeldCalls::Held> HeldCalls::hold(Held call) {
  ++count_;
  const QueueKey queue = call.queue;
  return queues_[queue].emplace_back(std::make_shared<Held>(std::move(call)));
}

void HeldCalls::release(Held& call, Done done) {
  call.request->begin(std::move(done));
  if (call.request->call.operation == Operation::send) call.request->call.pack_inputs();
  call.ready = true;
  // Look the queue up anew each time: posting a call may fail the group, which empties all queues.
  for (auto queue = queues_.find(call.queue);
       queue != queues_.end() && queue->second.front()->ready; queue = queues_.find(call.queue)) {
    const std::shared_ptr<Held> first = std::move(queue->second.front());
    queue->second.pop_front();
    if (queue->second.empty()) queues_.erase(queue);
    --count_;
    first->post(*std::exchange(first->request, nullptr));
  }
}

std::optional<WaitReport> HeldCalls::describe(const PendingOperation& operation) const {
  for (const auto& [queue, calls] : queues_) {
    for (const auto& held : calls) {
      if (&held->request->completion->operation != &operation) continue;
      return awaiting_instructions(services_.engine, channel_, *held->request);
    }
  }
  return std::nullopt;
}

void HeldCalls::fail_all(const Failure& failure) {
  count_ = 0;
  for (const auto& [queue, calls] : std::exchange(queues_, {})) {
    for (const auto& held : calls) {
      services_.finish(*std::exchange(held->request, nullptr), failure);
    }
  }
}

}  // namespace plait
