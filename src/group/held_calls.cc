#include "collective/held_calls.h"

#include <utility>

#include "collective/stall.h"

namespace plait {

std::shared_ptr<HeldCalls::Held> HeldCalls::hold(Held call) {
  ++count_;
  const Lane lane = call.lane;
  return lanes_[lane].emplace_back(std::make_shared<Held>(std::move(call)));
}

void HeldCalls::release(Held& call, Done done) {
  call.request->begin(std::move(done));
  if (call.request->call.operation == Operation::send) call.request->call.pack_inputs();
  call.ready = true;
  // Posting a call may fail the group, which empties the lanes.
  for (auto lane = lanes_.find(call.lane); lane != lanes_.end() && lane->second.front()->ready;
       lane = lanes_.find(call.lane)) {
    const std::shared_ptr<Held> first = std::move(lane->second.front());
    lane->second.pop_front();
    if (lane->second.empty()) lanes_.erase(lane);
    --count_;
    first->post(*std::exchange(first->request, nullptr));
  }
}

std::optional<WaitReport> HeldCalls::describe(const PendingOperation& operation) const {
  for (const auto& [lane, calls] : lanes_) {
    for (const auto& held : calls) {
      if (&held->request->completion->operation != &operation) continue;
      return awaiting_instructions(services_.engine, channel_, held->request->call);
    }
  }
  return std::nullopt;
}

void HeldCalls::fail_all(const Failure& failure) {
  count_ = 0;
  for (const auto& [lane, calls] : std::exchange(lanes_, {})) {
    for (const auto& held : calls) {
      services_.finish(*std::exchange(held->request, nullptr), failure);
    }
  }
}

}  // namespace plait
