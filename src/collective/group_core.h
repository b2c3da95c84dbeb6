#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "cluster/channel.h"
#include "cluster/shrink.h"
#include "collective/benches.h"
#include "collective/held_calls.h"
#include "collective/keyed_calls.h"
#include "collective/ordered_calls.h"
#include "collective/point_to_point.h"
#include "collective/services.h"

namespace plait {

// One member's side of a group: its boards and its three kinds of call. Only try_call() waits for
// peers. It must be closed before it is destroyed.
class GroupCore final : public std::enable_shared_from_this<GroupCore>,
                        private Channel::Listener,
                        private Loop::Client,
                        private PendingOperation::Owner {
 public:
  using Timeout = std::optional<Seconds>;
  // How the caller of a send or receive waits for it.
  enum class Waiting : uint8_t {
    at_once,
    later,      // The engine is told of it. The timeout starts with Completion::start_waiting().
    unbounded,  // It has no timeout, and the engine's syncs do not wait for it.
  };

  // A layer above that has the group to itself, and sends `packet` messages on its channel.
  class Tenant {
   public:
    virtual ~Tenant() = default;
    virtual void on_packet_bytes(Rank member, Bytes bytes) = 0;
    // A member has gone, or the group has failed.
    virtual void on_trouble() = 0;
    // Each needs all members, so they count as collectives when a member goes on to a shrink.
    virtual uint64_t steps_begun() const = 0;
  };

  // Needs the loop's lock. The group fails if it is not ready() at `ready_by`.
  GroupCore(const Services& services, Membership membership, Seconds timeout, Time ready_by);

  // From any thread, without the loop's lock:

  // Only its membership may be read without the lock.
  Channel& channel() { return channel_; }
  const Services& services() const { return services_; }
  Seconds timeout() const { return timeout_.load(std::memory_order_relaxed); }
  void set_timeout(Seconds timeout) { timeout_ = timeout; }
  uint64_t key_resolutions() const { return keyed_.resolutions(); }
  // What broke the group, or null.
  std::exception_ptr error() const;

  // Whether it has its boards, or has failed. No call may be made before.
  bool ready() const { return ready_.load(std::memory_order_acquire); }
  // Whether all that was sent and all collectives have ended.
  bool drained() const { return drained_.load() && ordered_.stream().idle(); }

  // Runs a collective on this thread and throws its error. Returns false, having done nothing, if
  // the stream is busy or an instruction uses its arrays. Else it may move from `call`.
  bool try_call(Call& call, Timeout timeout, const CallerHooks& hooks);

  // How many collectives without a key have started, and have yet to.
  uint64_t collectives_begun() const { return ordered_.begun(); }
  size_t queued_collectives() const { return ordered_.queued(); }

  // These return at once. Those that hold no stream throw ArgumentError beyond kMaxPendingCalls.
  std::shared_ptr<Completion> submit(Call call, Timeout timeout);
  // The engine is not told of a `blocking` one, unless that must wait for an instruction.
  std::shared_ptr<Completion> submit_keyed(KeyedRequest request, Timeout timeout, bool blocking);
  std::shared_ptr<Completion> submit_transfer(Call call, Rank peer, int64_t tag, Timeout timeout,
                                              Waiting waiting);

  // Inside a catch block, when an exception ends a call that the peers may be in: fails the group.
  void give_up() noexcept;

  // With the loop's lock:

  // Whether it is a call of this group.
  bool owns(const PendingOperation& operation) const { return operation.owner() == this; }
  void set_tenant(Tenant* tenant) { tenant_ = tenant; }
  Shrink& shrink() { return shrink_; }
  // Leaves the group, cancels what is pending and gives back the boards. See Channel::leave().
  void close(bool with_context = false);
  // For a loop that has failed: ends all calls and tells nobody. Allocates nothing.
  void abandon(const Failure& failure);
  bool closed() const { return closed_; }

 private:
  friend class BlockingCall;

  void on_message(Rank member, MessageKind kind, Reader& body) override;
  void on_trouble() override;
  uint64_t finished_calls() const override;
  bool is_finishing(uint64_t calls) const override;
  IssuedCalls issued_calls() const override;
  uint64_t latest_success() const override { return ordered_.succeeded(); }
  bool waits_beyond(Rank member, const IssuedCalls& calls) const override;
  bool poll() override;
  void tick(Time now) override;
  Topics topics() const override;
  WaitReport describe(const PendingOperation& operation) const override;
  void on_timeout(PendingOperation& operation) override;

  void end_calls(const Failure& failure);
  bool advance();
  void note_drained();
  bool accept(Request& request, Timeout timeout);
  void check_room() const;
  void release_when_clear(std::shared_ptr<HeldCalls::Held> held,
                          std::shared_ptr<Completion> completion, Operation operation,
                          const detail::Claim& claim);
  template <typename Kind, typename Post>
  std::shared_ptr<Completion> submit_unordered(Kind request, HeldCalls::Lane lane, Timeout timeout,
                                               bool blocking, Post post);
  uint64_t tenants_steps() const { return tenant_ != nullptr ? tenant_->steps_begun() : 0; }
  void finish_last_steps();
  void release_boards();

  const Services& services_;
  Channel channel_;
  std::atomic<Seconds> timeout_;
  PendingOperation forming_;  // Until it is ready.
  std::atomic<bool> ready_{false};
  std::atomic<bool> drained_{true};
  // A member has gone or the group has failed. Release: BlockingCall acquires it.
  std::atomic<bool> troubled_{false};
  std::atomic<bool> failed_{false};

  Benches benches_;
  Tenant* tenant_ = nullptr;
  bool closed_ = false;
  bool reminded_ = false;

  OrderedCalls ordered_;
  KeyedCalls keyed_;
  PointToPoint transfers_;
  HeldCalls held_;
  Shrink shrink_;
};

}  // namespace plait
