#pragma once

#include <atomic>
#include <memory>
#include <new>

#include "collective/call_builder.h"
#include "engine/scheduler.h"
#include "plait/group.h"
#include "plait/mutex.h"
#include "runtime/context_core.h"

namespace plait {

// Throws ArgumentError if `name`, the argument called `what`, is longer than kMaxNameBytes.
void check_name_length(std::string_view what, std::string_view name);

// Throws ArgumentError for a bad timeout or name.
void check_group_options(const GroupOptions& options);
// Throws unless `ranks` are distinct members of the group. Returns whether this rank is among them.
bool check_members(const Group& group, std::string_view argument, const std::vector<Rank>& ranks);

// What the copies of a public Group and its Works share. It checks a user's call, hands it to the
// GroupCore, and waits for it unless it is asynchronous. Destroying it closes the group.
//
// When a controller replaces a worker, the world and the workers' group are *redirected*: the
// copies that the program holds then stand for a group with the same ranks, on a new Runtime.
//
// Any thread may call it, without the event loop's lock. Its own state is constant or atomic,
// unless a field says otherwise.
class GroupHandle : public std::enable_shared_from_this<GroupHandle> {
 public:
  static Group wrap(std::shared_ptr<ContextCore> context, std::shared_ptr<GroupCore> core) {
    return Group(std::make_shared<GroupHandle>(std::move(context), std::move(core)));
  }
  // Forms a group of `context`, and waits for its other members. Throws if this rank has already
  // left the group `parent`.
  static Group form(const std::shared_ptr<ContextCore>& context, GroupRequest request,
                    Seconds timeout, const Channel* parent = nullptr);
  // The handle that `group` stands for. One from of() lives until the next redirection, and one
  // from hold() as long as both `group` and the pointer do.
  static GroupHandle& of(const Group& group) { return *hold(group); }
  static std::shared_ptr<GroupHandle> hold(const Group& group) { return group.handle_->current(); }
  // The handle with which `group` was made.
  static GroupHandle& original(const Group& group) { return *group.handle_; }
  // Makes all copies of `from` stand for `to`, which gets its timeout, and closes what they stood
  // for.
  static void redirect(const Group& from, const Group& to);

  GroupHandle(std::shared_ptr<ContextCore> context, std::shared_ptr<GroupCore> core);
  GroupHandle(const GroupHandle&) = delete;
  GroupHandle& operator=(const GroupHandle&) = delete;
  // In a forked child this closes nothing: the runtime keeps the core, and is never destroyed.
  ~GroupHandle() { close(is_world_); }

  // See hold(). Without a redirection the pointer owns nothing, which spares calls the counting.
  std::shared_ptr<GroupHandle> current() {
    if (!is_redirected_.load(std::memory_order_acquire)) return {std::shared_ptr<void>(), this};
    const ScopedLock lock(target_mutex_);
    return target_;
  }

  const std::shared_ptr<ContextCore>& context() const { return context_; }
  // A copy of this pointer keeps the context alive too.
  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  // The loop. Throws in a forked child, which must not take its parent's locks.
  Loop& own_loop() const {
    runtime_->require_own_process();
    return runtime_->loop();
  }
  GroupCore& core() const { return *core_; }
  const Channel& channel() const { return core_->channel(); }
  // How many collectives without a key this rank has issued.
  uint64_t sequence_number() const { return issued_.load(std::memory_order_relaxed); }
  // `timeout` if it is set, else the group's. Throws ArgumentError if `timeout` is invalid.
  Seconds timeout_or_default(std::optional<Seconds> timeout) const;

  // Makes this its context's world group, whose destruction tells the peers that the context has
  // closed. Call it before another thread can use the handle.
  void mark_as_world() { is_world_ = true; }
  // `with_context` tells the peers that the group's context closes too.
  void close(bool with_context) const { runtime_->close(core_, with_context); }

  // The world that this member has formed in grow(). It stays unused until a shrink of this group
  // has decided for it.
  std::optional<Group> grown_world();
  void set_grown_world(std::optional<Group> world);
  // For a world in which a worker has been replaced: sets the workers' group, which has formed with
  // it, and returns the one that was set.
  std::optional<Group> exchange_workers(std::optional<Group> workers);
  // Makes this the group whose members Context::cluster_sync() waits for.
  void mark_as_latest() { ContextCore::origin_of(context_)->set_latest_world(weak_from_this()); }

  // For a world group. A rank that closes one of several contexts stays in the job, so the syncs
  // and the controller, which use no group, would wait for that rank in vain. They pass each report
  // of their waits through this, under the loop's lock. It returns `report` unchanged, but throws
  // CancelledError if the context is closed here, and PeerError if it is closed on one of the
  // missing ranks.
  WaitReport require_open_contexts(WaitReport report) const;

  // Lets `fill` check the arguments and put them into a call. If they are invalid, the returned
  // call is "refused": its `refusal` holds the error's text. It must still be submitted, so that
  // the peers fail too instead of hanging.
  template <typename Fill>
  Call build(Operation operation, const CallOptions& options, Fill&& fill) const {
    runtime_->require_own_process();
    if (scheduler_.has_overtaken()) await_earlier_callbacks();
    Call call(operation);
    try {
      check(options);
      CallBuilder builder(call, channel().self(), channel().size());
      fill(builder);
      if (options.compress != Compression::none) builder.compress(options.compress);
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
      core_->give_up();  // Else this rank's next call would be paired with the peers' current one.
      throw;
    }
  }
  // A collective that the ranks pair up by its key, instead of by its order.
  Work keyed(KeyedRequest request, const CallOptions& options);
  // A send or a receive. A refused one is submitted only if `peer` is valid.
  Work transfer(Call call, Rank peer, int64_t tag, const CallOptions& options);

 private:
  static void check(const CallOptions& options);
  static Call refused(Operation operation, const std::exception& error);

  void await_earlier_callbacks() const;
  void compare_call_site(Call& call) const;
  Work ordered(Call& call, const CallOptions& options);
  template <typename Submit>
  Work submit_to_loop(const Call& call, const CallOptions& options, Submit submit);
  void await_room();

  const std::shared_ptr<ContextCore> context_;
  const std::shared_ptr<Runtime> runtime_;
  const std::shared_ptr<GroupCore> core_;
  detail::Scheduler& scheduler_;
  bool is_world_ = false;
  std::atomic<uint64_t> issued_{0};  // Collectives without a key.
  // The number of the running collective when a caller last waited for room.
  std::atomic<uint64_t> stalled_at_{UINT64_MAX};
  std::optional<Group> grown_world_;  // Guarded by the event loop's lock.
  std::optional<Group> workers_;      // Guarded by the event loop's lock.
  std::atomic<bool> is_redirected_{false};
  Mutex target_mutex_;  // No other lock is taken under it.
  std::shared_ptr<GroupHandle> target_ PLAIT_GUARDED_BY(target_mutex_);
};

// Blocks until the call has ended, and throws its failure. An interrupt fails the group.
// `owes_call_site` says that this thread has submitted the call without one. Defined in work.cc,
// beside the other waits for a call.
void await_call(const GroupHandle& group, Loop::Waiter& waiter, Completion& completion,
                bool owes_call_site = false);

}  // namespace plait
