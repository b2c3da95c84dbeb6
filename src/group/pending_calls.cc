// What applies to all of a group's unfinished calls at once: collectives matched by their order or
// by a key, sends and receives, and calls that are held back until the engine has finished with
// their arrays. Callers hold the event loop's lock.

#include "group/pending_calls.h"

namespace plait {

bool PendingCalls::poll() {
  const bool ordered_moved = ordered.poll(workspaces_.ordered());
  channel_.resume_failure();  // Another member's failure may have waited for that call to end.
  const bool keyed_moved = keyed.poll(workspaces_.keyed());
  const bool progressed = transfers.poll() || ordered_moved || keyed_moved;
  if (!channel_.gone().empty()) {
    if (!ordered_moved) ordered.check_peers(workspaces_.ordered());
    if (!keyed_moved) keyed.check_peers(workspaces_.keyed());
  }
  return progressed;
}

// The kinds of event for which a sleeping thread must be woken; see base/doorbell.h.
Topics PendingCalls::topics() const {
  const bool between_hosts = ordered.running() && workspaces_.span_hosts();
  return (ordered.pending() || held.pending() != 0 ? kLocalTopic : 0) |
         (ordered.running() || keyed.running() ? kWorkspaceTopic : 0) |
         (keyed.pending() + transfers.pending() != 0 || between_hosts ? kMessageTopic : 0);
}

void PendingCalls::finish_last_steps() {
  try {
    while (ordered.started() && ordered.poll(workspaces_.ordered())) continue;
    while (keyed.started() && keyed.poll(workspaces_.keyed())) continue;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the group keeps its first error.
  }
}

void PendingCalls::fail_all(const Failure& failure) {
  ordered.fail_all(failure);
  keyed.fail_all(failure);
  transfers.fail_all(failure);
  held.fail_all(failure);
  drained_ = true;
}

void PendingCalls::update_drained() {
  drained_.store(
      !ordered.pending() && keyed.pending() + held.pending() == 0 && !transfers.sending(),
      std::memory_order_release);
}

IssuedCalls PendingCalls::issued(uint64_t other_steps) const {
  const bool any_held = held.pending() != 0;  // A held call may be of any of the three kinds.
  IssuedCalls calls{ordered.issued() + other_steps};
  if (any_held || keyed.pending() != 0) calls.pending |= IssuedCalls::kKeyed;
  if (any_held || transfers.sending()) calls.pending |= IssuedCalls::kSends;
  if (any_held || transfers.receiving()) calls.pending |= IssuedCalls::kReceives;
  return calls;
}

bool PendingCalls::waits_beyond(MemberIndex member, const IssuedCalls& calls,
                                uint64_t other_steps) const {
  const auto lacks = [&](IssuedCalls::Pending kind) { return (calls.pending & kind) == 0; };
  return ordered.begun() + other_steps > calls.collectives ||
         (lacks(IssuedCalls::kKeyed) && keyed.has_unmatched()) ||
         (lacks(IssuedCalls::kSends) && transfers.is_awaited(Operation::recv, member)) ||
         (lacks(IssuedCalls::kReceives) && transfers.is_awaited(Operation::send, member));
}

WaitReport PendingCalls::describe(const PendingOperation& operation) const {
  if (auto report = ordered.describe(workspaces_.ordered(), operation)) return *std::move(report);
  if (auto report = keyed.describe(workspaces_.keyed(), operation)) return *std::move(report);
  if (auto report = transfers.describe(operation)) return *std::move(report);
  return held.describe(operation).value_or(WaitReport{"a call", channel_.name()});
}

}  // namespace plait
