#include "collective/group_core.h"

#include <new>
#include <stdexcept>
#include <utility>

#include "base/hash.h"
#include "base/text.h"
#include "collective/blocking_call.h"
#include "engine/scheduler.h"

namespace plait {
namespace {

using detail::Scheduler;

detail::Claim claim_of(const Services& services, const Request& request) {
  detail::Claim claim = services.claim(request.call);
  const std::shared_ptr<Completion>& completion = request.completion;
  claim.reported = {completion, &completion->reported};
  if (!request.call.refusal.empty()) completion->reported = true;  // Its caller throws at once.
  return claim;
}

}  // namespace

GroupCore::GroupCore(const Services& services, Membership membership, Seconds timeout,
                     Time ready_by)
    : services_(services),
      channel_(services.messenger, std::move(membership), *this),
      timeout_(timeout),
      forming_(services.loop().pending(), *this, PendingOperation::Kind::blocking),
      troubled_(!channel_.gone().empty()),
      benches_(services, channel_),
      ordered_(services, channel_),
      keyed_(services, channel_),
      transfers_(services, channel_),
      held_(services, channel_),
      shrink_(channel_, services.resolver) {
  services_.loop().activate(*this);
  const Time now = services_.loop().now();
  forming_.start(now, ready_by - now);
  poll();  // A leader makes the boards before it can do anything else, such as exit.
}

std::exception_ptr GroupCore::error() const {
  // The failure is set before the flag, and never changes.
  return failed_.load(std::memory_order_acquire) ? channel_.failure()->exception() : nullptr;
}

bool GroupCore::try_call(Call& call, Timeout timeout, const CallerHooks& hooks) {
  Scheduler& scheduler = Scheduler::of(services_.engine);
  if (!scheduler.idle() && !scheduler.is_clear(services_.claim(call))) return false;
  if (!ordered_.stream().try_enter()) return false;
  if (const auto failure = BlockingCall(*this, call, timeout, hooks).run()) failure->raise();
  return true;
}

void GroupCore::give_up() noexcept {
  const std::exception_ptr cause = std::current_exception();  // Null if pthread_exit() unwinds.
  services_.loop().locked_noexcept([&] {
    try {
      if (cause) std::rethrow_exception(cause);
    } catch (const Error& error) {
      return channel_.fail(Failure::from(error));
    } catch (const std::bad_alloc& error) {
      return channel_.fail(Failure::from(error));
    } catch (const std::logic_error& error) {
      return channel_.fail(Failure::from(error));
    } catch (...) {  // NOLINT(bugprone-empty-catch): an interrupt, whose what() may need the GIL.
    }
    channel_.fail({Failure::Kind::cancelled, "a call on " + channel_.title() + " was interrupted"});
  });
}

// Returns false, having ended the request, if the group has failed.
bool GroupCore::accept(Request& request, Timeout timeout) {
  if (channel_.failure()) {
    services_.finish(request, channel_.failure());
    return false;
  }
  services_.accept(request);
  PendingOperation& operation = request.completion->operation;
  operation.attach(services_.loop().pending(), *this, PendingOperation::Kind::background);
  if (timeout) {
    request.completion->has_own_timeout = true;
    operation.start(services_.loop().now(), *timeout);
  }
  services_.loop().activate(*this);
  return true;
}

void GroupCore::check_room() const {
  if (keyed_.pending() + transfers_.pending() + held_.pending() < kMaxPendingCalls) return;
  throw ArgumentError(concat(channel_.title(), " already has ", kMaxPendingCalls,
                             " pending sends, receives and keyed calls; wait for some"));
}

std::shared_ptr<Completion> GroupCore::submit(Call call, Timeout timeout) {
  const auto request = std::make_shared<Request>(std::move(call));
  detail::Claim claim = claim_of(services_, *request);
  claim.holds_up_calls = true;
  Instruction instruction{.name = name(request->call.operation),
                          .stream = ordered_.stream(),
                          .start = [group = shared_from_this(), request](Done done) {
                            Loop& loop = group->services_.loop();
                            loop.locked([&] {
                              group->ordered_.start(request, std::move(done), group->timeout());
                              if (group->ordered_.running()) loop.activate(*group);
                            });
                          }};
  bool accepted = false;
  services_.loop().locked([&] {
    accepted = accept(*request, timeout);
    if (accepted) ordered_.queue(request);
  });
  try {
    // Even a call that has failed already is submitted, so that its dependants are skipped.
    instruction.unthrottled = true;  // The caller waits for room, as a pending operation.
    Scheduler::of(services_.engine).submit({&instruction, 1}, {}, false, &claim);
  } catch (...) {
    if (!accepted) return request->completion;
    give_up();
    throw;
  }
  return request->completion;
}

// Calls `post(request)` under the loop's lock once no instruction, and no call of its lane, is in
// the way.
template <typename Kind, typename Post>
std::shared_ptr<Completion> GroupCore::submit_unordered(Kind request, HeldCalls::Lane lane,
                                                        Timeout timeout, bool blocking, Post post) {
  Scheduler& scheduler = Scheduler::of(services_.engine);
  std::shared_ptr<Completion> completion = request.completion;
  const Operation operation = request.call.operation;
  detail::Claim claim;
  bool clear = true;
  // Nobody can wait for a refused call, so the engine must not either.
  if (request.call.refusal.empty() && !(blocking && scheduler.idle())) {
    claim = claim_of(services_, request);
    clear = blocking ? scheduler.is_clear(claim)
                     : scheduler.try_begin(name(operation), services_.unordered, claim,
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
        completion->start_waiting(services_.loop().now(), this->timeout());
      }
      if (clear && !held_.occupied(lane)) return post(request);
      held = held_.hold({std::make_shared<Kind>(std::move(request)),
                         [post](Request& kept) { post(static_cast<Kind&>(kept)); }, lane, clear});
    });
    if (!clear) release_when_clear(std::move(held), completion, operation, claim);
  } catch (...) {
    if (accepted) give_up();
    const Loop::Access access(services_.loop());
    // If it was never accepted, this ends its instruction.
    services_.finish(completion, std::nullopt);
    throw;
  }
  return completion;
}

// `held` is null if the call has failed already. It is submitted so that its dependants are
// skipped.
void GroupCore::release_when_clear(std::shared_ptr<HeldCalls::Held> held,
                                   std::shared_ptr<Completion> completion, Operation operation,
                                   const detail::Claim& claim) {
  const auto start = [group = shared_from_this(), held = std::move(held),
                      completion = std::move(completion)](Done done) {
    Loop& loop = group->services_.loop();
    loop.locked([&] {
      if (!held || !held->request) {
        return loop.defer([done, completion] { done(completion->error()); });
      }
      group->held_.release(*held, std::move(done));
      if (!group->closed_) loop.activate(*group);
    });
  };
  Instruction instruction{
      .name = name(operation), .stream = services_.unordered, .start = start, .unthrottled = true};
  Scheduler::of(services_.engine).submit({&instruction, 1}, {}, false, &claim);
}

std::shared_ptr<Completion> GroupCore::submit_keyed(KeyedRequest request, Timeout timeout,
                                                    bool blocking) {
  const HeldCalls::Lane lane = request.hash;
  return submit_unordered(std::move(request), lane, timeout, blocking, [this](KeyedRequest& ready) {
    if (!ready.call.refusal.empty()) ready.role = KeyedRequest::Role::none;
    keyed_.submit(std::move(ready));
  });
}

std::shared_ptr<Completion> GroupCore::submit_transfer(Call call, Rank peer, int64_t tag,
                                                       Timeout timeout, Waiting waiting) {
  const bool sending = call.operation == Operation::send;
  Request request(std::move(call));
  request.completion->open_ended = waiting != Waiting::at_once;
  // Receives share a lane whatever their peer, since that may be any source.
  const HeldCalls::Lane lane = hash_mix(sending ? peer + 2 : 1, tag);
  return submit_unordered(std::move(request), lane, timeout, waiting != Waiting::later,
                          [this, sending, peer, tag](Request& ready) {
                            if (sending) return transfers_.send(std::move(ready), peer, tag);
                            transfers_.recv(std::move(ready), peer, tag);
                          });
}

void GroupCore::on_message(Rank member, MessageKind kind, Reader& body) {
  if (kind == MessageKind::survivors) return shrink_.on_survivors(member, body);
  if (channel_.failure()) return;
  Reader::require(kind >= MessageKind::offer);
  if (kind == MessageKind::packet) {
    if (tenant_ != nullptr) tenant_->on_packet_bytes(member, body.rest());
    return;
  }
  if (kind >= MessageKind::verdict) return benches_.on_message(member, kind, body);
  if (kind <= MessageKind::data) {
    transfers_.on_message(member, kind, body);
  } else {
    keyed_.on_message(member, kind, body);
  }
  note_drained();  // If that ended the last call, no poll() may follow.
}

void GroupCore::on_trouble() {
  if (const std::optional<Failure>& failure = channel_.failure()) {
    forming_.end();
    failed_.store(true, std::memory_order_release);
    ready_.store(true, std::memory_order_release);
    // A call whose last step all have published is over, whatever a member did next.
    finish_last_steps();
    end_calls(*failure);
  } else {
    transfers_.check_peers();
  }
  if (tenant_ != nullptr) tenant_->on_trouble();
  troubled_.store(true, std::memory_order_release);
  services_.loop().bell().ring(kAllTopics);
}

void GroupCore::end_calls(const Failure& failure) {
  ordered_.fail_all(failure);
  keyed_.fail_all(failure);
  transfers_.fail_all(failure);
  held_.fail_all(failure);
  drained_ = true;
}

void GroupCore::abandon(const Failure& failure) {
  channel_.abandon(failure);
  failed_.store(true, std::memory_order_release);
  ordered_.after_current(nullptr);  // Deferring it would allocate. Its caller leaves the stream.
  end_calls(failure);
  troubled_.store(true, std::memory_order_release);
  try {
    if (tenant_ != nullptr) tenant_->on_trouble();
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): its next wait throws.
  }
}

uint64_t GroupCore::finished_calls() const {
  return benches_.span_hosts() ? ordered_.begun() - (ordered_.started() ? 1 : 0) : 0;
}

bool GroupCore::is_finishing(uint64_t calls) const {
  return ordered_.started() && ordered_.begun() <= calls;
}

IssuedCalls GroupCore::issued_calls() const {
  const bool held = held_.pending() != 0;
  IssuedCalls calls{ordered_.issued() + tenants_steps()};
  if (held || keyed_.pending() != 0) calls.pending |= IssuedCalls::kKeyed;
  if (held || transfers_.sending()) calls.pending |= IssuedCalls::kSends;
  if (held || transfers_.receiving()) calls.pending |= IssuedCalls::kReceives;
  return calls;
}

bool GroupCore::waits_beyond(Rank member, const IssuedCalls& calls) const {
  const auto lacks = [&](IssuedCalls::Pending kind) { return (calls.pending & kind) == 0; };
  return ordered_.begun() + tenants_steps() > calls.collectives ||
         (lacks(IssuedCalls::kKeyed) && keyed_.has_unmatched()) ||
         (lacks(IssuedCalls::kSends) && transfers_.is_awaited(Operation::recv, member)) ||
         (lacks(IssuedCalls::kReceives) && transfers_.is_awaited(Operation::send, member));
}

void GroupCore::finish_last_steps() {
  try {
    while (ordered_.started() && ordered_.poll(benches_.ordered())) continue;
    while (keyed_.started() && keyed_.poll(benches_.keyed())) continue;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first error is kept.
  }
}

bool GroupCore::advance() {
  if (!ready()) {
    if (!benches_.open()) return false;
    forming_.end();
    ready_.store(true, std::memory_order_release);
    return true;
  }
  const bool ordered_moved = ordered_.poll(benches_.ordered());
  channel_.resume_failure();
  const bool keyed_moved = keyed_.poll(benches_.keyed());
  const bool progressed = transfers_.poll() || ordered_moved || keyed_moved;
  if (!channel_.gone().empty()) {
    if (!ordered_moved) ordered_.check_peers(benches_.ordered());
    if (!keyed_moved) keyed_.check_peers(benches_.keyed());
  }
  return progressed;
}

bool GroupCore::poll() {
  if (channel_.failure()) return false;
  bool progressed = true;
  try {
    progressed = advance();
  } catch (const Error& error) {
    channel_.fail(Failure::from(error));
  }
  note_drained();
  return progressed || channel_.failure();
}

void GroupCore::note_drained() {
  const bool drained =
      !ordered_.pending() && keyed_.pending() + held_.pending() == 0 && !transfers_.sending();
  drained_.store(drained, std::memory_order_release);
}

void GroupCore::tick(Time /*now*/) {
  // The member that went may have been passing on the news of this group, which a call now needs.
  if (benches_.span_hosts() && !channel_.gone().empty() && !std::exchange(reminded_, true)) {
    services_.resolver.remind(channel_.id(), channel_.members());
  }
  if (!ready() || channel_.failure()) return;
  benches_.tick();
  keyed_.tick();
}

WaitReport GroupCore::describe(const PendingOperation& operation) const {
  if (&operation == &forming_) {
    return {.subject = "forming " + channel_.title(),
            .missing = {benches_.creator()},
            .detail = " to share its memory"};
  }
  if (auto report = ordered_.describe(benches_.ordered(), operation)) return *std::move(report);
  if (auto report = keyed_.describe(benches_.keyed(), operation)) return *std::move(report);
  if (auto report = transfers_.describe(operation)) return *std::move(report);
  return held_.describe(operation).value_or(WaitReport{"a call", channel_.name()});
}

void GroupCore::on_timeout(PendingOperation& operation) {
  channel_.fail(operation.timeout_failure());
}

Topics GroupCore::topics() const {
  if (!ready()) return kLocalTopic;
  const bool on_wires = ordered_.running() && benches_.span_hosts();
  return (ordered_.pending() || held_.pending() != 0 ? kLocalTopic : 0) |
         (ordered_.running() || keyed_.running() ? kBoardTopic : 0) |
         (keyed_.pending() + transfers_.pending() != 0 || on_wires ? kMessageTopic : 0);
}

void GroupCore::close(bool with_context) {
  if (std::exchange(closed_, true)) return;
  const Failure closed{Failure::Kind::cancelled, channel_.title() + " is closed"};
  shrink_.cancel(closed);
  channel_.leave(closed, with_context);
  services_.loop().remove(*this);
  benches_.decline();
  // A caller's thread may still be on the board, so the stream decides when.
  services_.loop().defer([group = shared_from_this()] { group->release_boards(); });
}

void GroupCore::release_boards() {
  const auto release = [group = shared_from_this()](const Done& done) {
    group->benches_.release();
    done();
  };
  try {
    services_.engine.submit(
        {.name = "close", .stream = ordered_.stream(), .start = release, .unthrottled = true});
  } catch (const CancelledError&) {  // NOLINT(bugprone-empty-catch)
    // Another thread has shut the engine down meanwhile. The boards go with the group.
  }
}

}  // namespace plait
