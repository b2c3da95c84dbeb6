// Context::rank_sync(), which waits for this rank's instructions (the tasks of its Engine), and
// cluster_sync(), which then waits for the other ranks: through ClusterSync, or on a controller
// through a request to each worker. A SyncCall belongs to the calling thread, and uses those
// protocols under the event loop's lock.

#include <utility>

#include "base/blocking_wait.h"
#include "base/scope_exit.h"
#include "base/text.h"
#include "engine/scheduler.h"
#include "runtime/controller_world.h"

namespace plait {
namespace {

// One call of a sync. All its waits share one deadline.
class SyncCall {
 public:
  SyncCall(const GroupHandle& world, const char* name, std::optional<Seconds> timeout)
      : world_(world),
        loop_(world_.own_loop()),
        stack_(world_.runtime()->stack()),
        scheduler_(detail::Scheduler::of(world.core().services().engine)),
        name_(name),
        wait_(loop_, world_.timeout_or_default(timeout)) {}

  void await_own_work() {
    if (const auto failure = scheduler_.await_submitted(wait_, name_)) failure->raise();
  }

  void raise_own_failure() const {
    if (const auto failure = scheduler_.take_failure()) throw failure->error();
  }

  void sync_all_ranks() {
    await_own_work();
    ClusterSync& sync = stack_.cluster_sync();
    SyncReport own;
    // Only peek: if this call is abandoned, the next sync must still find the failure.
    if (const auto failure = scheduler_.peek_failure()) own = report_of(*failure);
    Loop::Waiter waiter(loop_);
    loop_.locked([&] { sync.begin(std::move(own)); });
    try {
      await_result(waiter, sync);
    } catch (...) {
      loop_.locked_noexcept([&] { sync.abandon(); });
      throw;
    }
    if (sync.outcome().failure) sync.outcome().failure->raise();
    if (!sync.outcome().report.failed.empty()) raise(sync.outcome().report);
  }

  // False if it must be repeated, since a replacement has moved the controller to another world.
  bool sync_workers() {
    await_own_work();  // It does not poll the loop, so it must precede the Loop::Waiter.
    ControllerRpc& rpc = stack_.controller_rpc();
    const Loop::Waiter waiter(loop_);
    const RpcMessage request = RpcMessage::encode(RpcMessage::Kind::sync, name_);
    const auto pending = issue_when_possible(world_, wait_, name_, /*workers=*/{}, [&] {
      return rpc.issue(name_, request, rpc.all_workers());
    });
    if (!pending) return false;
    const auto report = [&] { return world_.require_open_contexts(rpc.describe_wait(*pending)); };
    const auto failure = wait_.until([&] { return pending->all_answered(); }, report);
    if (failure) failure->raise();
    const std::exception_ptr error = loop_.locked([&] { return rpc.take_failure(); });
    if (error) std::rethrow_exception(error);
    raise_own_failure();
    return true;
  }

 private:
  // Only rank 0 knows who is late, so a rank that waits long keeps asking it. At the deadline the
  // rank withdraws its arrival, and the answer to that names the ranks in the TimeoutError.
  void await_result(Loop::Waiter& waiter, ClusterSync& sync) {
    const auto ended = [&] { return sync.ended(); };
    const auto check_interrupt = [&] { loop_.pending().check_interrupt(); };
    // Says whether the sync has ended meanwhile.
    const auto ask = [&](bool withdraw) {
      loop_.locked([&] { sync.ask(withdraw); });
      waiter.wait([&] { return sync.ended() || sync.answered(); },
                  loop_.now() + ClusterSync::kAnswerTime, check_interrupt);
      return sync.ended();
    };
    const auto report = [&] { return WaitReport{.subject = name_, .missing = sync.late()}; };

    if (waiter.wait(ended, wait_.wake_at(), std::ref(check_interrupt))) return;
    // An arrival does not wake an idle rank 0, but a question does. Rank 0 may know of a lost rank.
    if (loop_.now() < wait_.deadline() && ask(/*withdraw=*/false)) return;
    const auto report_and_ask_again = [&] {
      world_.require_open_contexts(report());
      sync.ask_again();
      return report();
    };
    if (!wait_.until(ended, report_and_ask_again) || ask(/*withdraw=*/true)) return;
    if (const auto failure = wait_.until(ended, report)) failure->raise();
  }

  SyncReport report_of(const detail::DependencyGraph::FailureSummary& failure) const {
    return {{stack_.messenger().rank()},
            std::string(failure.name.view()),
            std::string(shorten(Failure::from(failure.error()).text, SyncReport::kMaxTextBytes))};
  }

  // A rank whose own instruction failed reports that one, with its cause.
  [[noreturn]] void raise(const SyncReport& all) const {
    const auto own = scheduler_.take_failure();
    const SyncReport shown = own ? report_of(*own) : all;
    const Process& where = stack_.messenger().roster()[shown.failed[0]];
    std::string text = str_format("{}: on {}, {}", name_, where.describe(), shown.text);
    if (all.failed.size() > 1) text += "\n  instructions failed on " + describe_ranks(all.failed);
    throw InstructionError(text, shown.instruction, own ? own->cause : nullptr, all.failed);
  }

  const GroupHandle& world_;
  Loop& loop_;
  ProtocolStack& stack_;
  detail::Scheduler& scheduler_;
  const char* const name_;
  BlockingWait wait_;
};

}  // namespace

void Context::rank_sync(std::optional<Seconds> timeout) const {
  const auto world = GroupHandle::hold(world_);
  SyncCall sync(*world, "rank_sync", timeout);
  sync.await_own_work();
  sync.raise_own_failure();
}

void Context::cluster_sync(std::optional<Seconds> timeout) const {
  const ContextCore& context = *GroupHandle::original(world_).context();
  context.require_open();
  const auto latest = context.latest_world().value_or(GroupHandle::hold(world_));
  if (!latest) {
    throw PeerError("cluster_sync: the group to which the job last grew has ended", {});
  }
  SyncCall sync(*latest, "cluster_sync", timeout);
  const ControllerRpc::Role role = latest->runtime()->stack().controller_rpc().role();
  if (role == ControllerRpc::Role::worker) {
    throw ArgumentError("cluster_sync is the controller's call alone; a worker has rank_sync");
  }
  if (role == ControllerRpc::Role::controller) {
    if (!sync.sync_workers()) cluster_sync(timeout);
    return;
  }
  std::atomic<bool>& busy = latest->runtime()->stack().in_cluster_sync();
  if (busy.exchange(true)) throw ArgumentError("another thread of this rank is in cluster_sync");
  const ScopeExit clear_on_return([&] { busy.store(false, std::memory_order_release); });
  sync.sync_all_ranks();
}

}  // namespace plait
