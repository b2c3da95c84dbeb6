// The life of a group on one member: forming (getting its workspaces, the shared memory for
// collectives), handling messages, failing and closing. Callers hold the event loop's lock, except
// for give_up(), which takes it, and release_workspaces(), which only submits an instruction to the
// engine. The atomic flags are stored under the lock, and the program's threads read them without
// it.

#include "group/group_core.h"

#include <new>
#include <stdexcept>
#include <utility>

namespace plait {

GroupCore::GroupCore(const GroupServices& services, Membership membership, Seconds timeout,
                     Time ready_by)
    : services_(services),
      channel_(services.messenger, std::move(membership), *this),
      timeout_(timeout),
      forming_(services.loop().pending(), *this, PendingOperation::Kind::blocking),
      has_error_(!channel_.gone().empty()),
      workspaces_(services, channel_),
      calls_(services, channel_, workspaces_),
      submitter_(*this),
      shrink_(channel_, services.resolver) {
  services_.loop().activate(*this);
  const Time now = services_.loop().now();
  forming_.start(now, ready_by - now);
  // If this member creates the workspaces, it does so now: its program might exit before the loop's
  // next turn.
  poll();
}

bool GroupCore::try_finish_forming() {
  if (!workspaces_.open()) return false;
  forming_.end();
  ready_.store(true, std::memory_order_release);
  return true;
}

WaitReport GroupCore::describe(const PendingOperation& /*forming*/) const {
  return {.subject = "forming " + channel_.title(),
          .missing = {workspaces_.creator()},
          .detail = " to share its memory"};
}

bool GroupCore::poll() {
  if (channel_.failure()) return false;
  bool progressed = true;
  try {
    progressed = ready() ? calls_.poll() : try_finish_forming();
  } catch (const Error& error) {
    channel_.fail(Failure::from(error));
  }
  calls_.update_drained();
  return progressed || channel_.failure();
}

void GroupCore::tick(Time /*now*/) {
  // The member that has gone may have been relaying the news that this group has formed. A call
  // needs all members to know of the group, so tell them again, once.
  if (workspaces_.span_hosts() && !channel_.gone().empty() && !std::exchange(reminded_, true)) {
    services_.resolver.remind(channel_.id(), channel_.members());
  }
  if (!ready() || channel_.failure()) return;
  workspaces_.tick();
  calls_.keyed.tick();
}

void GroupCore::on_message(MemberIndex member, MessageKind kind, Reader& body) {
  const MessageHandler handler = handler_of(kind);
  if (handler == MessageHandler::shrink) return shrink_.on_survivors(member, body);
  if (channel_.failure()) return;  // It can only shrink (regroup its survivors).
  switch (handler) {
    case MessageHandler::leader_streams:
    case MessageHandler::straggler_probe:
      return workspaces_.on_message(member, kind, body);
    case MessageHandler::packet_streams:
      if (packet_handler_ != nullptr) packet_handler_->on_packet_bytes(member, body.rest());
      return;
    case MessageHandler::point_to_point:
      calls_.transfers.on_message(member, kind, body);
      break;
    default:
      Reader::require(handler == MessageHandler::keyed_calls);
      calls_.keyed.on_message(member, kind, body);
  }
  // Refreshes the flag that says that no call is pending. If the message ended the last call, no
  // poll() may follow.
  calls_.update_drained();
}

// The number of collectives that have ended here. If this member fails, it sends the number to the
// others, which finish that many before they fail too. On one host it is 0: a finished call has
// left all that they need in the workspace.
uint64_t GroupCore::finished_calls() const {
  return workspaces_.span_hosts() ? calls_.ordered.begun() - (calls_.ordered.started() ? 1 : 0) : 0;
}

// Whether one of the first `calls` collectives still runs here.
bool GroupCore::is_finishing(uint64_t calls) const {
  return calls_.ordered.started() && calls_.ordered.begun() <= calls;
}

void GroupCore::on_error() {
  if (const std::optional<Failure>& failure = channel_.failure()) {
    forming_.end();
    failed_.store(true, std::memory_order_release);
    ready_.store(true, std::memory_order_release);  // Ends any wait for the group to form.
    // A call for which all members have already done their part succeeds, whatever a member did
    // next.
    calls_.finish_last_steps();
    calls_.fail_all(*failure);
  } else {
    calls_.transfers.check_peers();
  }
  if (packet_handler_ != nullptr) packet_handler_->on_error();
  has_error_.store(true, std::memory_order_release);
  services_.loop().wakeup().notify(kAllTopics);
}

// Fails the group for all members, with the exception that is being handled.
void GroupCore::give_up() noexcept {
  const std::exception_ptr cause = std::current_exception();  // Null if pthread_exit() unwinds.
  services_.loop().locked_noexcept(
      [&] { channel_.fail(Failure::ending(cause, "a call on " + channel_.title())); });
}

// For an event loop that has failed: ends all calls here, tells no other member, and allocates
// nothing.
void GroupCore::abandon(const Failure& failure) {
  channel_.abandon(failure);
  failed_.store(true, std::memory_order_release);
  // A thread in a blocking call may have asked the loop to release the group's engine stream when
  // the call ends. Scheduling that would allocate, so cancel it. The thread releases the stream
  // itself when it wakes.
  calls_.ordered.after_current(nullptr);
  calls_.fail_all(failure);
  has_error_.store(true, std::memory_order_release);
  try {
    if (packet_handler_ != nullptr) packet_handler_->on_error();
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the pipeline's wait throws.
  }
}

// `with_context` says that the whole Context closes, not just this group.
void GroupCore::close(bool with_context) {
  if (std::exchange(closed_, true)) return;
  const Failure closed{Failure::Kind::cancelled, channel_.title() + " is closed"};
  shrink_.cancel(closed);
  channel_.leave(closed, with_context);
  services_.loop().remove(*this);
  workspaces_.decline();  // Refuses shared memory that has yet to arrive.
  services_.loop().defer([group = shared_from_this()] { group->release_workspaces(); });
}

// A caller's thread may still be running a collective on a workspace. It holds the group's engine
// stream meanwhile, so an instruction on that stream frees the workspaces.
void GroupCore::release_workspaces() {
  const auto release = [group = shared_from_this()](const Done& done) {
    group->workspaces_.release();
    done();
  };
  try {
    services_.engine.submit({.name = "close",
                             .stream = calls_.ordered.stream(),
                             .start = release,
                             .unthrottled = true});
  } catch (const CancelledError&) {  // NOLINT(bugprone-empty-catch)
    // Another thread has shut the engine down meanwhile. The group's destructor frees them.
  }
}

}  // namespace plait
