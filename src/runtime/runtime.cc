#include "runtime/runtime.h"

#include <sys/resource.h>

#include <algorithm>
#include <cstdio>
#include <thread>

#include "base/thread.h"
#include "runtime/bootstrap.h"
#include "runtime/placement.h"

namespace plait {
namespace {

// How long pending work may delay a close.
constexpr Duration kGrace = std::chrono::seconds(2);
constexpr Seconds kLongestFlush{30};

// How long a leader that was not told where the others run waits before it opens its TCP port.
constexpr Duration kWaitForNeighbours = std::chrono::seconds(1);

// The usual soft limit of 1,024 would stop a job at about 20 ranks a host, since it also bounds the
// descriptors that all of a user's processes have on their way: at the start, up to 5 for each
// pair.
void allow_descriptors_for(int ranks) {
  constexpr rlim_t kPerRank = 8;
  constexpr rlim_t kForTheUser = 896;
  const rlim_t neighbours = std::min(ranks, 256);
  const rlim_t wanted = kForTheUser + kPerRank * ranks + 5 * neighbours * (neighbours - 1) / 2;
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= wanted) return;
  limit.rlim_cur = std::min(wanted, limit.rlim_max);
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

Runtime::Runtime(CallerHooks hooks)
    : hooks_(std::move(hooks)),
      loop_(clock_, doorbell_.get(), [this] { poller_.wake(); }),
      arena_(std::make_shared<Arena>()) {
  loop_.pending().set_interrupt_check(hooks_.check_interrupt);
  const Loop::Access access(loop_);
  loop_.on_failure([this](const Failure& failure) { on_loop_failure(failure); });
}

// The protocols may be half changed, so nothing more is sent. The peers see the connections end.
void Runtime::on_loop_failure(const Failure& failure) {
  if (node_) node().abandon(failure);
  status_desk_.reset();
  try {
    if (network_) network_->transport().close();
    failure.raise();
  } catch (const std::exception& error) {
    // The peers will say that this rank died, and it may make no call that would give the cause.
    if (node_) std::fprintf(stderr, "%s (rank %d)\n", error.what(), node().messenger().rank());
  }
}

void Runtime::release(Runtime* runtime) {
  if (runtime->in_forked_child()) return;  // Its threads and locks are the parent's.
  if (!on_plait_thread()) return delete runtime;
  // A callback held the last reference, and its thread cannot wait for itself to end.
  try {
    start_thread("plait-close", [runtime] { delete runtime; }).detach();
  } catch (const std::exception&) {
    runtime->end();  // The threads and the connections end, and only its memory stays.
  }
}

Runtime::Started Runtime::start(const ContextOptions& options) {
  allocate_thread_locals();
  const Settings settings = Settings::from_environment();
  const Seconds timeout = options.timeout.value_or(settings.timeout);
  require_timeout(timeout);
  std::optional<TraceFile> trace_file;
  if (!settings.trace.empty()) trace_file.emplace(settings.trace);

  NodeOptions node_options{
      .warnings = {.after = settings.warn_after},
      .tuning = {.isa = settings.isa},
      .threads = settings.threads,
      .engine = {.stall_warning = settings.warn_after, .check_interrupt = options.check_interrupt},
      .trace_events = trace_file ? TraceFile::kEvents : 0};

  const std::shared_ptr<Runtime> runtime(new Runtime({options.check_interrupt, options.call_site}),
                                         release);
  runtime->loop_.pending().set_warnings(node_options.warnings);
  runtime->poller_.start(runtime->loop_);
  auto world = runtime->join(options, settings, timeout, std::move(node_options));
  runtime->open_to_view(std::move(trace_file));
  return {runtime, std::move(world)};
}

std::shared_ptr<GroupCore> Runtime::join(const ContextOptions& options, const Settings& settings,
                                         Seconds timeout, NodeOptions node_options) {
  {
    const Loop::Access access(loop_);
    const Launch launch = choose_launch(options);
    loop_.pending().set_rank(launch.rank);
    status_desk_.emplace(poller_, loop_, launch);
  }
  Bootstrap bootstrap(options, settings, timeout, loop_, poller_);
  allow_descriptors_for(bootstrap.launch.size);
  leader_ip_ = bootstrap.leader_ip;
  Process self{.rank = bootstrap.launch.rank, .world_size = bootstrap.launch.size};
  describe_this_process(self);
  const Time listen_at = self.rank == 0 ? loop_.now() + kWaitForNeighbours : kNever;
  auto world = form(
      [&] {
        network_.emplace(loop_, poller_, doorbell_, arena_, settings, bootstrap, self);
        node_.emplace(loop_, network_->transport(), self.rank, std::move(node_options));
        return node().join(self, bootstrap.leader_address, timeout);
      },
      [&] {
        if (hooks_.check_interrupt) hooks_.check_interrupt();
        if (loop_.now() < listen_at) return;
        loop_.locked([&] {
          if (node().messenger().roster().empty()) network_->listen();
        });
      });
  bootstrap.mark_used();
  host_timeout_ = settings.host_timeout;
  loop_.locked([&] {
    if (node().messenger().sites().count() == 1) network_->stay_local();
  });
  return world;
}

void Runtime::open_to_view(std::optional<TraceFile> trace_file) {
  if (trace_file) trace_file_.emplace(std::move(*trace_file));
  loop_.locked([&] { status_desk_.emplace(poller_, loop_, node()); });
}

void Runtime::write_trace() {
  if (!trace_file_) return;
  const Messenger& messenger = node().messenger();
  const std::string name = messenger.roster()[messenger.rank()].describe() + ' ' + node().role();
  trace_file_->add(node().trace(), messenger.rank(), name);
}

void Runtime::refuse_child() {
  throw Error("this process is a fork of a rank, and cannot use its parent's context or groups");
}

std::shared_ptr<GroupCore> Runtime::form(const std::function<std::shared_ptr<Forming>()>& begin,
                                         const std::function<void()>& on_tick) {
  require_own_process();
  Loop::Waiter waiter(loop_);
  const std::shared_ptr<Forming> forming = loop_.locked(begin);
  try {
    waiter.wait([&] { return forming->done(); }, kNever, on_tick);
  } catch (...) {
    loop_.locked_noexcept([&] {
      if (forming->group) {
        node().close(*forming->group);
      } else if (!forming->failure) {
        forming->cancel({Failure::Kind::cancelled, "forming a group was interrupted"});
      }
    });
    throw;
  }
  if (forming->failure) forming->failure->raise();
  return std::move(forming->group);
}

std::shared_ptr<Arena> Runtime::arena() {
  require_own_process();
  const Loop::Access access(loop_);
  if (!arena_) context_closed().raise();
  return arena_;
}

std::shared_ptr<void> Runtime::allocate(size_t size_bytes) { return arena()->allocate(size_bytes); }

SharedBuffer Runtime::locate(Bytes memory) { return arena()->locate(memory.data(), memory.size()); }

std::shared_ptr<Mapping> Runtime::map(const Process& owner, const SharedBuffer& buffer) {
  return loop_.locked([&] { return network_->shared_memory().map(owner.address, buffer); });
}

void Runtime::close(GroupCore& group, bool with_context) noexcept {
  if (in_forked_child()) return;
  Loop::Waiter waiter(loop_);
  try {
    waiter.wait([&] { return group.drained(); }, loop_.now() + kGrace);
  } catch (const Error&) {
    return;  // The loop has failed, and the group with it.
  }
  loop_.locked_noexcept([&] {
    had_failure_ |= !group.closed() && group.error() != nullptr;
    node().close(group, with_context);
  });
}

// Throws only the failure of the loop.
void Runtime::leave() {
  const Time deadline = loop_.now() + kGrace;
  std::vector<std::shared_ptr<GroupCore>> groups;
  loop_.locked([&] { groups = node().open_groups(); });
  Loop::Waiter(loop_).wait([&] { return std::ranges::all_of(groups, &GroupCore::drained); },
                           deadline);
  const Messenger& messenger = node().messenger();
  const Time soon = std::max(deadline, loop_.now() + kTick);
  Time limit = soon;
  loop_.locked([&] {
    for (const auto& group : groups) had_failure_ |= group->error() != nullptr;
    // Other hosts may still need what this rank's last calls sent, unless the job is in trouble.
    if (messenger.sites().count() > 1 && !messenger.has_losses() && !had_failure_) {
      limit = std::max(soon, deadline_after(loop_.now(), std::min(host_timeout_, kLongestFlush)));
    }
    node().leave();
  });
  Loop::Waiter waiter(loop_);
  waiter.wait([&] { return messenger.may_go(); }, soon);
  waiter.wait([&] { return network_->transport().flushed(); }, limit);
}

void Runtime::shut_down(bool interruptible) {
  if (in_forked_child() || closing_.exchange(true)) return;
  try {
    if (node_) leave();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it has left all the same.
  }
  poller_.stop();
  {
    const Loop::Access access(loop_);
    status_desk_.reset();
    if (network_) network_->transport().close();
    poller_.close();
    doorbell_.get().bell.ring();  // Sleepers would not hear the new one.
    doorbell_.make_private();
    arena_.reset();
  }
  if (node_) node().stop_threads(interruptible);
  write_trace();
}

void Runtime::end() noexcept {
  try {
    shut_down(false);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): only the trace is lost.
  }
  // A close() that was interrupted, or called by a callback, has left them running.
  if (node_) node().stop_threads(false);
}

}  // namespace plait
