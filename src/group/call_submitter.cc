// Takes calls from the program's threads into a group. The engine orders a call among instructions
// by the memory that it reads and writes. A call is "clear" once no unfinished instruction
// conflicts with those accesses. It is "refused" if this member cannot run it, as with invalid
// arguments; it is still submitted, so that the peers get an error. The group's state is changed
// only under the event loop's lock.

#include "group/call_submitter.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "base/text.h"
#include "group/blocking_call.h"
#include "group/group_core.h"

namespace plait {
namespace {

// How long a small asynchronous call waits for peers that are in step, before it returns.
constexpr Duration kMaxInlineWait = std::chrono::microseconds(4);

}  // namespace

CallSubmitter::CallSubmitter(GroupCore& group)
    : group_(group),
      services_(group.services()),
      calls_(group.calls()),
      scheduler_(detail::Scheduler::of(services_.engine)) {}

// Enters the stream of the collectives without a key, if it is idle and the call is clear.
bool CallSubmitter::try_enter(const Call& call) {
  return (scheduler_.idle() || scheduler_.is_clear(services_.accesses_of(call))) &&
         calls_.ordered.stream().try_enter();
}

bool CallSubmitter::try_call(Call& call, Timeout timeout) {
  if (!try_enter(call)) return false;
  if (const auto failure = BlockingCall(group_, call, timeout).run()) failure->raise();
  return true;
}

detail::CallAccesses CallSubmitter::accesses_of(const Request& request, bool is_ordered) const {
  detail::CallAccesses accesses = services_.accesses_of(request.call);
  const std::shared_ptr<Completion>& completion = request.completion;
  accesses.holds_up_calls = is_ordered;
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

std::shared_ptr<Completion> CallSubmitter::submit(Call call, Timeout timeout, CallSite call_site) {
  const auto request = std::make_shared<Request>(std::move(call));
  request->completion->call_site = std::move(call_site);
  const detail::CallAccesses accesses = accesses_of(*request, /*is_ordered=*/true);
  auto start = [context = services_.borrower.lock(), group = group_.shared_from_this(),
                request](Done done) {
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

std::shared_ptr<Completion> CallSubmitter::submit_small(Call call, Timeout timeout) {
  Loop& loop = services_.loop();
  if (group_.workspaces().span_hosts() || group_.has_error() || !try_enter(call)) {
    std::string call_site = loop.pending().find_call_site();
    Loop::Waiter waiter(loop);
    std::shared_ptr<Completion> completion = submit(std::move(call), timeout, std::move(call_site));
    waiter.postpone_hand_over();
    return completion;
  }
  std::shared_ptr<Request> request;
  std::optional<CollectiveRoutine> routine;  // Stays empty if the group has failed.
  try {
    request = std::make_shared<Request>(std::move(call));
    // The group may have closed, and freed its workspace, before this thread entered.
    if (!group_.failed()) routine.emplace(run_while_peers_keep_up(request->call));
    if (routine && routine->done() && calls_.ordered.succeeded() == calls_.ordered.begun()) {
      calls_.ordered.stream().leave();
      return nullptr;
    }
    request->completion->call_site = loop.pending().find_call_site();
    request->completion->token =
        scheduler_.take_over(name(request->call.operation), calls_.ordered.stream(),
                             accesses_of(*request, /*is_ordered=*/true));
  } catch (...) {
    routine.reset();
    group_.give_up();
    calls_.ordered.stream().leave();
    throw;
  }
  hand_to_loop(request, routine, timeout);
  return request->completion;
}

CollectiveRoutine CallSubmitter::run_while_peers_keep_up(Call& call) {
  CollectiveRoutine routine =
      calls_.ordered.begin(group_.workspaces().ordered(), call, /*on_caller=*/true);
  Spinner spinner({.busy = std::min(services_.loop().spin_policy().busy, kMaxInlineWait)});
  while (!routine.done()) {
    if (routine.poll()) {
      spinner.reset();
    } else if (!spinner.pause()) {
      break;
    }
  }
  return routine;
}

// Makes a call that this thread has begun an ordinary asynchronous one.
void CallSubmitter::hand_to_loop(const std::shared_ptr<Request>& request,
                                 std::optional<CollectiveRoutine>& routine, Timeout timeout) {
  Loop& loop = services_.loop();
  Loop::Waiter waiter(loop);
  try {
    loop.locked([&] {
      if (!accept(*request, timeout)) return routine.reset();
      request->completion->start_waiting(loop.now(), group_.timeout());
      calls_.ordered.adopt(request, request->call, *std::move(routine));
    });
  } catch (...) {  // The loop has failed, and may not know of the call's instruction.
    routine.reset();
    const Loop::Lock lock(loop);
    services_.finish(*request, /*failure=*/std::nullopt);
    throw;
  }
  waiter.postpone_hand_over();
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
    accesses = accesses_of(request, /*is_ordered=*/false);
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
  const auto start = [context = services_.borrower.lock(), group = group_.shared_from_this(),
                      held = std::move(held), completion = std::move(completion)](Done done) {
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
                                                        bool blocking, CallSite call_site) {
  request.completion->call_site = std::move(call_site);
  const HeldCalls::QueueKey queue = request.hash;
  const auto post = [this](KeyedRequest& ready) {
    if (!ready.call.refusal.empty()) ready.role = KeyedRequest::Role::none;
    calls_.keyed.submit(std::move(ready));
  };
  return submit_unordered(std::move(request), queue, timeout, blocking, post);
}

std::shared_ptr<Completion> CallSubmitter::submit_transfer(Call call, Rank peer, int64_t tag,
                                                           Timeout timeout, Waiting waiting,
                                                           CallSite call_site) {
  const bool sending = call.operation == Operation::send;
  Request request(std::move(call));
  request.completion->call_site = std::move(call_site);
  request.completion->open_ended = waiting == Waiting::later;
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
