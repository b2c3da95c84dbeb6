#include "runtime/syncs.h"

#include <algorithm>
#include <utility>

#include "base/blocking_wait.h"
#include "base/text.h"
#include "engine/scheduler.h"
#include "runtime/group_handle.h"
#include "runtime/share.h"

namespace plait {
namespace {

using detail::Scheduler;

// One call of a sync.
class Sync {
 public:
  Sync(const Group& world, const char* name, Seconds timeout)
      : world_(world),
        runtime_(*GroupHandle::of(world).runtime()),
        node_(runtime_.node()),
        name_(name),
        wait_(runtime_.loop(), timeout) {}

  void await_own_work() {
    if (const auto failure = scheduler().settle(wait_, name_)) failure->raise();
  }

  void raise_own_failure() const {
    if (const auto failure = scheduler().take_failure()) throw failure->error();
  }

  void meet_all_ranks() {
    await_own_work();
    ClusterSync& sync = node_.cluster_sync();
    SyncReport own;
    // The engine keeps the failure for now, in case this call is abandoned.
    if (const auto failure = scheduler().peek_failure()) own = report_of(*failure);
    Loop::Waiter waiter(runtime_.loop());
    locked([&] { sync.begin(std::move(own)); });
    try {
      await_verdict(waiter, sync);
    } catch (...) {
      runtime_.loop().locked_noexcept([&] { sync.abandon(); });
      throw;
    }
    if (sync.outcome().failure) sync.outcome().failure->raise();
    if (!sync.outcome().report.failed.empty()) raise(sync.outcome().report);
  }

  void drive_workers() {
    await_own_work();  // Before the waiter: this wait does not turn the loop.
    Orders& orders = node_.orders();
    const Loop::Waiter waiter(runtime_.loop());
    const Parcel parcel = Parcel::make(Parcel::Kind::sync, name_, {});
    std::shared_ptr<Receipt> receipt;
    locked([&] { receipt = orders.issue(name_, parcel, orders.all_workers()); });
    const auto failure = wait_.until([&] { return receipt->all_answered(); },
                                     [&] { return checked(orders.describe_wait(*receipt)); });
    if (failure) failure->raise();
    std::exception_ptr error;
    locked([&] { error = orders.take_failure(); });
    if (error) std::rethrow_exception(error);
    raise_own_failure();
  }

 private:
  Scheduler& scheduler() const { return Scheduler::of(GroupHandle::of(world_).engine()); }

  WaitReport checked(WaitReport report) const {
    require_open_contexts(world_, name_, report.missing);
    return report;
  }

  template <typename Action>
  void locked(Action action) const {
    runtime_.loop().locked(action);
  }

  // Only rank 0 knows who is late, so it is asked again and again.
  void await_verdict(Loop::Waiter& waiter, ClusterSync& sync) {
    Loop& loop = runtime_.loop();
    const auto ended = [&] { return sync.ended(); };
    const auto check_interrupt = [&] { loop.pending().check_interrupt(); };
    // Says whether the sync has ended meanwhile.
    const auto ask = [&](bool withdraw) {
      locked([&] { sync.ask(withdraw); });
      waiter.wait([&] { return sync.ended() || sync.answered(); },
                  loop.now() + ClusterSync::kAnswerTime, check_interrupt);
      return sync.ended();
    };
    const auto report = [&] { return WaitReport{.subject = name_, .missing = sync.late()}; };

    if (waiter.wait(ended, wait_.wake_at(), std::ref(check_interrupt))) return;
    // Only a question wakes an idle rank 0, which may know that a rank is gone.
    if (loop.now() < wait_.deadline() && ask(false)) return;
    const auto report_and_ask_again = [&] {
      require_open_contexts(world_, name_, sync.late());
      sync.ask_again();
      return report();
    };
    if (!wait_.until(ended, report_and_ask_again) || ask(true)) return;
    if (const auto failure = wait_.until(ended, report)) failure->raise();
  }

  SyncReport report_of(const detail::Graph::Failure& failure) const {
    return {{node_.messenger().rank()},
            std::string(failure.name.view()),
            std::string(shorten(Failure::from(failure.error()).text, SyncReport::kMaxTextBytes))};
  }

  // A rank whose own work failed shows that, with its cause.
  [[noreturn]] void raise(const SyncReport& all) const {
    const auto own = scheduler().take_failure();
    const SyncReport shown = own ? report_of(*own) : all;
    std::string text = concat(
        name_, ": on ", node_.messenger().roster()[shown.failed[0]].describe(), ", ", shown.text);
    if (all.failed.size() > 1) text += "\n  instructions failed on " + describe_ranks(all.failed);
    throw InstructionError(text, shown.instruction, own ? own->cause : nullptr, all.failed);
  }

  const Group& world_;
  Runtime& runtime_;
  Node& node_;
  const char* const name_;
  BlockingWait wait_;
};

}  // namespace

void rank_sync(const Group& world, Seconds timeout) {
  GroupHandle::of(world).runtime()->require_own_process();
  require_timeout(timeout);
  Sync sync(world, "rank_sync", timeout);
  sync.await_own_work();
  sync.raise_own_failure();
}

void cluster_sync(const Group& world, Seconds timeout) {
  Runtime& runtime = *GroupHandle::of(world).runtime();
  Share::of(GroupHandle::of(world).runtime()).require_open();
  require_timeout(timeout);
  Sync sync(world, "cluster_sync", timeout);
  const Orders::Role role = runtime.node().orders().role();
  if (role == Orders::Role::worker) {
    throw ArgumentError("cluster_sync is the controller's call alone; a worker has rank_sync");
  }
  if (role == Orders::Role::controller) return sync.drive_workers();
  std::atomic<bool>& busy = runtime.node().in_cluster_sync();
  if (busy.exchange(true)) throw ArgumentError("another thread of this rank is in cluster_sync");
  const std::unique_ptr<std::atomic<bool>, void (*)(std::atomic<bool>*)> leave(
      &busy, [](std::atomic<bool>* flag) { flag->store(false, std::memory_order_release); });
  sync.meet_all_ranks();
}

}  // namespace plait
