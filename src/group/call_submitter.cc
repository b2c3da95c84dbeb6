// Takes calls from the program's threads into a group. The engine orders a call among instructions
// by the memory that it reads and writes. A call is "clear" once no unfinished instruction
// conflicts with those accesses. It is "refused" if this member cannot run it, as with invalid
// arguments; it is still submitted, so that the peers get an error. The group's state is changed
// only under the event loop's lock.

#include "group/call_submitter.h"

#include <utility>

#include "base/hash.h"
#include "base/text.h"
#include "group/blocking_call.h"
#include "group/group_core.h"

namespace plait {

CallSubmitter::CallSubmitter(GroupCore& group)
    : group_(group),
      services_(group.services()),
      calls_(group.calls()),
      scheduler_(detail::Scheduler::of(services_.engine)) {}

bool CallSubmitter::try_call(Call& call, Timeout timeout, const CallerHooks& hooks) {
  if (!scheduler_.idle() && !scheduler_.is_clear(services_.accesses_of(call))) return false;
  if (!calls_.ordered.stream().try_enter()) return false;
  if (const auto failure = BlockingCall(group_, call, timeout, hooks).run()) failure->raise();
  return true;
}

detail::CallAccesses CallSubmitter::accesses_of(const Request& request) const {
  detail::CallAccesses accesses = services_.accesses_of(request.call);
  const std::shared_ptr<Completion>& completion = request.completion;
  accesses.reported = {completion, &completion->reported};
  if (!request.call.refusal.empty()) completion->reported = true;  // Its caller throws at once.
  return accesses;
}

bool CallSubmitter::accept(Request& request, Timeout timeout) {
  if (const std::optional<Failure>& failure = group_.channel().failure()) {
    services_.finish(request, failure);
    return false;
  }
  services_.accept(request);
  PendingOperation& operation = request.completion->operation;
  operation.attach(services_.loop().pending(), calls_, PendingOperation::Kind::background);
  if (timeout) {
    request.completion->has_own_timeout = true;
    operation.start(services_.loop().now(), *timeout);
  }
  services_.loop().activate(group_);
  return true;
}

void CallSubmitter::check_room() const {
  const size_t pending =
      calls_.keyed.pending() + calls_.transfers.pending() + calls_.held.pending();
  if (pending < kMaxPendingCalls) return;
  throw ArgumentError(
      str_format("{} already has {} pending sends, receives and keyed calls; wait for some",
                 group_.channel().title(), kMaxPendingCalls));
}

std::shared_ptr<Completion> CallSubmitter::submit(Call call, Timeout timeout) {
  const auto request = std::make_shared<Request>(std::move(call));
  detail::CallAccesses accesses = accesses_of(*request);
  accesses.holds_up_calls = true;
  auto start = [group = group_.shared_from_this(), request](Done done) {
    Loop& loop = group->services().loop();
    loop.locked([&] {
      group->calls().ordered.start(request, std::move(done), group->timeout());
      if (group->calls().ordered.running()) loop.activate(*group);
    });
  };
  Instruction instruction{.name = name(request->call.operation),
                          .stream = calls_.ordered.stream(),
                          .start = std::move(start),
                          .unthrottled = true};  // The caller has already waited for room.
  bool accepted = false;
  services_.loop().locked([&] {
    accepted = accept(*request, timeout);
    if (accepted) calls_.ordered.queue(request);
  });
  try {
    // Even a call that has failed already is submitted, so that its dependants are skipped.
    scheduler_.submit({&instruction, 1}, /*fallback=*/{}, /*after_all=*/false, &accesses);
  } catch (...) {
    if (!accepted) return request->completion;
    group_.give_up();
    throw;
  }
  return request->completion;
}

// Calls `post(request)` under the loop's lock once the call is clear, and no earlier call is held
// back in its `queue`.
template <typename Kind, typename Post>
std::shared_ptr<Completion> CallSubmitter::submit_unordered(Kind request, HeldCalls::QueueKey queue,
                                                            Timeout timeout, bool blocking,
                                                            Post post) {
  std::shared_ptr<Completion> completion = request.completion;
  const Operation operation = request.call.operation;
  detail::CallAccesses accesses;
  bool clear = true;
  // The program gets no handle with which to wait for a refused call, so the engine must not wait
  // for it either.
  if (request.call.refusal.empty() && !(blocking && scheduler_.idle())) {
    accesses = accesses_of(request);
    clear = blocking ? scheduler_.is_clear(accesses)
                     : scheduler_.try_begin(name(operation), services_.unordered, accesses,
                                            completion->token.emplace());
  }
  std::shared_ptr<HeldCalls::Held> held;
  bool accepted = false;
  try {
    if (clear && operation == Operation::send) request.call.pack_inputs();
    services_.loop().locked([&] {
      check_room();
      accepted = accept(request, timeout);
      if (!accepted) return;
      if (!completion->open_ended) {
        completion->start_waiting(services_.loop().now(), group_.timeout());
      }
      if (clear && !calls_.held.occupied(queue)) return post(request);
      const auto post_later = [post](Request& kept) { post(static_cast<Kind&>(kept)); };
      held =
          calls_.held.hold({std::make_shared<Kind>(std::move(request)), post_later, queue, clear});
    });
    if (!clear) release_when_clear(std::move(held), completion, operation, accesses);
  } catch (...) {
    if (accepted) group_.give_up();
    const Loop::Lock lock(services_.loop());
    // If the call was never accepted, this ends the instruction that try_begin() began.
    services_.finish(completion, /*failure=*/std::nullopt);
    throw;
  }
  return completion;
}

// Submits an instruction that releases the held call when the engine starts it. `held` is null if
// the call has failed already; the instruction then fails too, so that its dependants are skipped.
void CallSubmitter::release_when_clear(std::shared_ptr<HeldCalls::Held> held,
                                       std::shared_ptr<Completion> completion, Operation operation,
                                       const detail::CallAccesses& accesses) {
  const auto start = [group = group_.shared_from_this(), held = std::move(held),
                      completion = std::move(completion)](Done done) {
    Loop& loop = group->services().loop();
    loop.locked([&] {
      if (!held || !held->request) {
        return loop.defer([done, completion] { done(completion->error()); });
      }
      group->calls().held.release(*held, std::move(done));
      if (!group->closed()) loop.activate(*group);
    });
  };
  Instruction instruction{
      .name = name(operation), .stream = services_.unordered, .start = start, .unthrottled = true};
  scheduler_.submit({&instruction, 1}, /*fallback=*/{}, /*after_all=*/false, &accesses);
}

std::shared_ptr<Completion> CallSubmitter::submit_keyed(KeyedRequest request, Timeout timeout,
                                                        bool blocking) {
  const HeldCalls::QueueKey queue = request.hash;
  const auto post = [this](KeyedRequest& ready) {
    if (!ready.call.refusal.empty()) ready.role = KeyedRequest::Role::none;
    calls_.keyed.submit(std::move(ready));
  };
  return submit_unordered(std::move(request), queue, timeout, blocking, post);
}

std::shared_ptr<Completion> CallSubmitter::submit_transfer(Call call, Rank peer, int64_t tag,
                                                           Timeout timeout, Waiting waiting) {
  const bool sending = call.operation == Operation::send;
  Request request(std::move(call));
  request.completion->open_ended = waiting != Waiting::at_once;
  // Receives with one tag share a queue whatever their peer, since that may be kAnySource.
  const HeldCalls::QueueKey queue = hash_mix(sending ? peer + 2 : 1, tag);
  const auto post = [this, sending, peer, tag](Request& ready) {
    if (sending) return calls_.transfers.send(std::move(ready), peer, tag);
    calls_.transfers.recv(std::move(ready), peer, tag);
  };
  return submit_unordered(std::move(request), queue, timeout,
                          /*blocking=*/waiting != Waiting::later, post);
}

}  // namespace plait
