#pragma once

#include <atomic>
#include <memory>
#include <new>
#include <string>

#include "collective/call_builder.h"
#include "engine/scheduler.h"
#include "plait/group.h"
#include "runtime/runtime.h"

namespace plait {

// What the copies of a Group and its Work share. Takes users' calls to the group's core, by the
// fastest way that is open, and waits for them.
class GroupHandle : public std::enable_shared_from_this<GroupHandle> {
 public:
  static Group wrap(std::shared_ptr<Runtime> runtime, std::shared_ptr<GroupCore> core);
  static GroupHandle& of(const Group& group) { return *group.handle_; }

  GroupHandle(std::shared_ptr<Runtime> runtime, std::shared_ptr<GroupCore> core);
  GroupHandle(const GroupHandle&) = delete;
  GroupHandle& operator=(const GroupHandle&) = delete;
  ~GroupHandle();

  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  GroupCore& core() const { return *core_; }
  // Of its context.
  Engine& engine() const { return core_->services().engine; }
  // It is a context's world, so its end is the context's. Precedes any use by another thread.
  void mark_as_world() { is_world_ = true; }
  const Channel& channel() const { return core_->channel(); }
  uint64_t sequence_number() const { return issued_.load(std::memory_order_relaxed); }

  // Lets `fill` check the arguments. If it refuses them, so does the call that is returned.
  template <typename Fill>
  Call build(Operation operation, const CallOptions& options, Fill&& fill) const {
    runtime_->require_own_process();
    if (scheduler_.has_overtaken()) await_earlier_callbacks();
    Call call(operation);
    try {
      check(options);
      CallBuilder builder(call, channel().self(), channel().size());
      fill(builder);
    } catch (const std::exception& error) {
      call = refused(operation, error);
    }
    return call;
  }

  template <typename Fill>
  Work collective(Operation operation, const CallOptions& options, Fill&& fill) {
    try {
      Call call = build(operation, options, fill);
      if (options.key.empty()) return ordered(call, options);
      return keyed(KeyedRequest(std::move(call), options.key), options);
    } catch (const std::bad_alloc&) {
      core_->give_up();  // Else this rank's next call would meet the peers' present one.
      throw;
    }
  }
  Work keyed(KeyedRequest request, const CallOptions& options);
  // A refused call reaches `peer` only if that is a member, or any source.
  Work transfer(Call call, Rank peer, int64_t tag, const CallOptions& options);

  // These start the group's timeout for a send or receive that had none.
  void wait(Completion& completion, std::optional<Seconds> timeout) const;
  void then(Completion& completion, std::function<void(std::exception_ptr)> callback,
            const CallbackOptions& options) const;

  bool wait_for(Completion& completion, Seconds duration) const;
  std::vector<Rank> awaited_ranks(const Completion& completion) const;
  // Breaks the group, unless `completion` has ended.
  void cancel(const Completion& completion) const;

 private:
  static void check(const CallOptions& options);
  static Call refused(Operation operation, const std::exception& error);

  void await_earlier_callbacks() const;
  Work ordered(Call& call, const CallOptions& options);
  template <typename Submit>
  Work on_loop(const Call& call, const CallOptions& options, Submit submit);
  void await_room();
  bool block_on(Loop::Waiter& waiter, Completion& completion, Time deadline) const;
  void await(Loop::Waiter& waiter, Completion& completion) const;

  const std::shared_ptr<Runtime> runtime_;
  std::shared_ptr<GroupCore> core_;
  detail::Scheduler& scheduler_;
  bool is_world_ = false;
  std::atomic<uint64_t> issued_{0};
  // The number of the running collective when a caller last waited for room.
  std::atomic<uint64_t> stalled_at_{UINT64_MAX};
};

}  // namespace plait
