#pragma once

#include <atomic>
#include <memory>

#include "cluster/groups/shrink.h"
#include "group/call_submitter.h"

namespace plait {

// One member's side of a group, through its life: it forms (gets its workspaces, the shared memory
// for collectives), may fail or shrink (form a new group of its survivors), and is closed, which
// must precede its destruction. It passes the channel's messages and the loop's turns to its parts.
// Calls enter through submitter() and then live in calls().
//
// The event loop's lock guards it; the two headings below say when callers must hold that lock. Its
// atomics, except for the timeout, are stored under the lock.
class GroupCore final : public std::enable_shared_from_this<GroupCore>,
                        public Loop::Pollable,
                        private Channel::Delegate,
                        private PendingOperation::Owner {
 public:
  // A pipeline, which has the group to itself and sends `packet` messages on its channel.
  class PacketHandler {
   public:
    virtual ~PacketHandler() = default;
    virtual void on_packet_bytes(MemberIndex member, Bytes bytes) = 0;
    // A member has gone, or the group has failed.
    virtual void on_error() = 0;
    // Each step of the pipeline needs all members. So steps count as collectives when members
    // compare how many calls they have issued before a shrink.
    virtual uint64_t steps_begun() const = 0;
  };

  // Needs the loop's lock. The group fails if it is not ready() at `ready_by`.
  GroupCore(const GroupServices& services, Membership membership, Seconds timeout, Time ready_by);

  // From any thread, without the loop's lock:

  // Each of these objects says which of its methods need the lock. The channel's membership needs
  // none.
  Channel& channel() { return channel_; }
  GroupWorkspaces& workspaces() { return workspaces_; }
  PendingCalls& calls() { return calls_; }
  CallSubmitter& submitter() { return submitter_; }
  const GroupServices& services() const { return services_; }

  Seconds timeout() const { return timeout_.load(std::memory_order_relaxed); }
  void set_timeout(Seconds timeout) { timeout_ = timeout; }

  // Whether it has its workspaces, or has failed. No call may be made before.
  bool ready() const { return ready_.load(std::memory_order_acquire); }
  // Whether all sends and all collectives have ended.
  bool drained() const { return calls_.drained(); }
  // Once this holds, channel().failure() is set and never changes, so it needs no lock.
  bool failed() const { return failed_.load(std::memory_order_acquire); }
  // Whether the group has failed or a member has gone (died or left).
  bool has_error(std::memory_order order = std::memory_order_seq_cst) const {
    return has_error_.load(order);
  }
  // What made the group fail, or null.
  std::exception_ptr error() const { return failed() ? channel_.failure()->exception() : nullptr; }

  // Inside a catch block, when an exception ends a call that the peers may be in: fails the group.
  void give_up() noexcept;

  // With the loop's lock:

  // Advances the forming or the calls, and returns whether anything made progress.
  bool poll() override;
  // Whether the operation is a call of this group, or its forming.
  bool owns(const PendingOperation& operation) const {
    return operation.owner() == &calls_ || &operation == &forming_;
  }
  // Borrows `handler` until it is replaced. Null removes it.
  void set_packet_handler(PacketHandler* handler) { packet_handler_ = handler; }
  Shrink& shrink() { return shrink_; }
  // Leaves the group, cancels what is pending and frees the workspaces. `with_context` says that
  // the whole Context closes; see Channel::leave().
  void close(bool with_context = false);
  // For a loop that has failed: ends all calls and tells nobody. Allocates nothing.
  void abandon(const Failure& failure);
  bool closed() const { return closed_; }

 private:
  void on_message(MemberIndex member, MessageKind kind, Reader& body) override;
  void on_error() override;
  uint64_t finished_calls() const override;
  bool is_finishing(uint64_t calls) const override;
  IssuedCalls issued_calls() const override { return calls_.issued(packet_steps()); }
  uint64_t latest_success() const override { return calls_.ordered.succeeded(); }
  bool waits_beyond(MemberIndex member, const IssuedCalls& calls) const override {
    return calls_.waits_beyond(member, calls, packet_steps());
  }
  void tick(Time now) override;
  Topics topics() const override { return ready() ? calls_.topics() : kLocalTopic; }
  // These two are for forming_.
  WaitReport describe(const PendingOperation& operation) const override;
  void on_timeout(PendingOperation& forming) override { channel_.fail(forming.timeout_failure()); }

  uint64_t packet_steps() const { return packet_handler_ ? packet_handler_->steps_begun() : 0; }
  bool try_finish_forming();
  void release_workspaces();

  const GroupServices& services_;
  Channel channel_;
  std::atomic<Seconds> timeout_;
  PendingOperation forming_;  // The wait for the workspaces.
  // These three only ever rise, with release order.
  std::atomic<bool> ready_{false};
  std::atomic<bool> has_error_{false};
  std::atomic<bool> failed_{false};
  bool closed_ = false;
  bool reminded_ = false;  // See tick().
  PacketHandler* packet_handler_ = nullptr;

  GroupWorkspaces workspaces_;
  PendingCalls calls_;
  CallSubmitter submitter_;
  Shrink shrink_;
};

}  // namespace plait
