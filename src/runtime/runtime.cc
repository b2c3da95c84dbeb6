// Starts a rank (finds the others, opens the transports, joins the job) and shuts it down again.
// This code runs on the program's threads, and takes the event loop's lock for the network, the
// protocol stack, the arena and the status server. The atomic `closing_` lets only one thread shut
// down.

#include "runtime/runtime.h"

#include <algorithm>
#include <cstdio>
#include <functional>

#include "base/scope_exit.h"
#include "base/thread.h"
#include "rendezvous/bootstrap.h"
#include "runtime/descriptor_limit.h"
#include "runtime/live_trace.h"
#include "runtime/this_process.h"

namespace plait {
namespace {

// How long pending work may delay a close.
constexpr Duration kGrace = std::chrono::seconds(2);
// How long unsent data for other hosts may delay a shutdown.
constexpr Seconds kLongestFlush{30};

// If rank 0 was not told where the others run, it expects them on its own host. It opens its TCP
// port if the job has not formed after this long.
constexpr Duration kListenDelay = std::chrono::seconds(1);

}  // namespace

Runtime::Runtime(CallerHooks hooks, const Inheritance& inherited)
    : engine_owner_(inherited.owner),
      hooks_(std::move(hooks)),
      loop_(clock_, doorbell_.get(), [this] { poller_.wake(); }),
      arena_(inherited.arena ? inherited.arena : std::make_shared<Arena>()) {
  loop_.pending().set_interrupt_check(hooks_.check_interrupt);
  loop_.pending().set_call_site_hook(hooks_.call_site);
  const Loop::Lock access(loop_);
  loop_.on_failure([this](const Failure& failure) { on_loop_failure(failure); });
}

// The protocols may be half changed, so nothing more is sent. The peers see the connections end.
void Runtime::on_loop_failure(const Failure& failure) {
  if (stack_) stack().abandon(failure);
  status_server_.reset();
  join_listener_.reset();
  try {
    if (network_) network_->transport().close();
    failure.raise();
  } catch (const std::exception& error) {
    // The peers will say that this rank died, and the program may never make a call that throws the
    // cause. So print it.
    if (stack_)
      std::fprintf(stderr, "%s (rank %d)\n", error.what(), Rank{stack().messenger().rank()});
  }
}

// The deleter of the shared pointer.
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

std::pair<std::shared_ptr<Runtime>, std::shared_ptr<GroupCore>> Runtime::start(
    const ContextOptions& options, const Settings& settings, const StartOptions& start) {
  std::optional<TraceFile> trace_file;
  if (!settings.trace.empty()) trace_file.emplace(settings.trace);
  const std::shared_ptr<Runtime> runtime(
      new Runtime({options.check_interrupt, options.call_site}, start.inherited), release);
  std::shared_ptr<GroupCore> world = runtime->join(options, settings, start);
  if (trace_file) runtime->start_trace(std::move(*trace_file));
  return {runtime, std::move(world)};
}

std::shared_ptr<GroupCore> Runtime::join(const ContextOptions& options, const Settings& settings,
                                         const StartOptions& start) {
  StackOptions stack_options{
      .warnings = {.after = settings.warn_after},
      .tuning = {.isa = settings.isa},
      .threads = settings.threads,
      .engine = {.stall_warning = settings.warn_after, .check_interrupt = options.check_interrupt},
      .trace_events = settings.trace.empty() ? 0 : TraceFile::kEvents,
      .world_engine = start.inherited.engine};
  stack_options.world_name = start.world_name;
  // The roster is looked at last: once this rank has it, others may take the job for formed.
  const auto check = [&] {
    if (hooks_.check_interrupt) hooks_.check_interrupt();
    if (start.give_up && start.give_up() &&
        loop_.locked([&] { return !stack_ || stack().messenger().roster().empty(); })) {
      throw CancelledError("a rank or a newcomer has dropped out before all had joined");
    }
  };
  loop_.pending().set_interrupt_check(check);
  const ScopeExit restore([&] { loop_.pending().set_interrupt_check(hooks_.check_interrupt); });
  loop_.pending().set_warnings(stack_options.warnings);
  checks_call_sites_ = settings.check_call_sites;
  poller_.start(loop_);
  {
    const Loop::Lock access(loop_);
    const Launch launch = choose_launch(options);
    loop_.pending().set_rank(launch.rank);
    status_server_.emplace(poller_, status_responder_, launch.rank, launch.size);
  }
  Bootstrap bootstrap(options, settings, settings.timeout, loop_, poller_, start.spread,
                      start.preferred);
  allow_descriptors_for(bootstrap.launch.size);
  leader_ip_ = bootstrap.leader_ip;
  Process self{
      .rank = bootstrap.launch.rank, .world_size = bootstrap.launch.size, .uses_tls = settings.tls};
  describe_this_process(self);
  const Time listen_at = self.rank == 0 ? loop_.now() + kListenDelay : kNever;
  auto world = form(
      [&] {
        network_.emplace(loop_, poller_, doorbell_, arena_, settings, bootstrap, self);
        stack_.emplace(loop_, network_->transport(), self.rank, std::move(stack_options));
        return stack().join(self, bootstrap.leader_address, settings.timeout);
      },
      [&] {
        check();
        if (loop_.now() < listen_at) return;
        loop_.locked([&] {
          if (stack().messenger().roster().empty()) network_->listen();
        });
      });
  bootstrap.mark_job_formed();
  host_timeout_ = settings.host_timeout;
  loop_.locked([&] {
    if (stack().messenger().roster().topology().host_count() == 1) network_->stay_local();
    start_status();
  });
  return world;
}

// Replaces the status server of the start by one that knows the job. Needs the loop's lock.
void Runtime::start_status() {
  Messenger& messenger = stack().messenger();
  status_responder_.set_stack(stack());
  status_relay_.emplace(
      messenger, StatusRelay::Hooks{std::bind_front(&StatusResponder::answer, &status_responder_),
                                    is_stopped});
  status_server_.emplace(poller_, status_responder_, messenger.rank(), messenger.roster().size(),
                         &messenger.roster(), &*status_relay_);
}

// SIGTERM moves the events so far to the file. If the process lives on, its close adds the rest.
void Runtime::start_trace(TraceFile file) {
  trace_file_.emplace(std::move(file));
  try {
    sigterm_hook_.emplace([this]() -> SigtermHook::Save {
      std::string name = trace_process_name(stack());
      return
          [this, name = std::move(name), layout = stack().trace().take(waits_in_progress(loop_))] {
            trace_file_->add(layout, stack().messenger().rank(), name);
          };
    });
  } catch (const Error&) {
    warn("the trace will be lost on SIGTERM: " + describe_cause(std::current_exception()));
  }
}

void Runtime::finish_trace() {
  const ScopeExit release([this] {
    sigterm_hook_.reset();
    trace_file_.reset();
  });
  const std::string name = trace_process_name(stack());
  const auto add = [&] {
    trace_file_->add(stack().trace().take(), stack().messenger().rank(), name);
  };
  sigterm_hook_ ? sigterm_hook_->finish(add) : add();
}

void Runtime::refuse_child() {
  throw Error("this process is a fork of a rank, and cannot use its parent's context or groups");
}

std::shared_ptr<GroupCore> Runtime::form(
    const std::function<std::shared_ptr<PendingGroup>()>& begin,
    const std::function<void()>& on_tick) {
  require_own_process();
  std::string call_site = loop_.pending().find_call_site();
  Loop::Waiter waiter(loop_);
  const std::shared_ptr<PendingGroup> pending = loop_.locked([&] {
    const PendingOperations::CallSiteScope scope(loop_.pending(), std::move(call_site));
    return begin();
  });
  try {
    waiter.wait([&] { return pending->done(); }, kNever,
                on_tick ? on_tick : hooks_.check_interrupt);
  } catch (...) {
    loop_.locked_noexcept([&] {
      if (pending->group) {
        stack().close(*pending->group);
      } else if (!pending->failure) {
        pending->cancel({Failure::Kind::cancelled, "forming a group was interrupted"});
      }
    });
    throw;
  }
  if (pending->failure) pending->failure->raise();
  return std::move(pending->group);
}

std::shared_ptr<Arena> Runtime::arena() {
  require_own_process();
  const Loop::Lock access(loop_);
  if (!arena_) context_closed().raise();
  return arena_;
}

std::shared_ptr<Mapping> Runtime::map(const Process& owner, const SharedBuffer& buffer) {
  return loop_.locked([&] { return network_->shared_memory().map(owner.address, buffer); });
}

void Runtime::listen_for_newcomers(const JoinAddress& address, const std::string& interface) {
  loop_.locked([&] {
    join_listener_.emplace(poller_, address, interface, kProtocolVersion, waiting_newcomers_);
  });
}

std::vector<JoinConnection> Runtime::take_applicants() {
  return loop_.locked([&] {
    return join_listener_ ? join_listener_->take_applicants() : std::vector<JoinConnection>();
  });
}

void Runtime::stop_listening_for_newcomers() {
  loop_.locked([&] { join_listener_.reset(); });
}

void Runtime::retire() {
  loop_.locked_noexcept([&] {
    join_listener_.reset();
    if (stack().open_groups().empty()) status_server_.reset();
  });
}

Time Runtime::await_drained(std::span<const std::shared_ptr<GroupCore>> groups) {
  const Time deadline = loop_.now() + kGrace;
  try {
    Loop::Waiter(loop_).wait([&] { return std::ranges::all_of(groups, &GroupCore::drained); },
                             deadline);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the groups have failed with the loop.
  }
  return deadline;
}

void Runtime::close(const std::shared_ptr<GroupCore>& group, bool with_context) noexcept {
  if (in_forked_child()) return;
  await_drained({&group, 1});
  loop_.locked_noexcept([&] {
    had_failure_ |= !group->closed() && group->error() != nullptr;
    stack().close(*group, with_context);
  });
}

// Closes all groups, says goodbye, and waits for that to be sent. Throws only the loop's failure.
void Runtime::leave() {
  const auto groups = loop_.locked([&] { return stack().open_groups(); });
  const Time grace_end = await_drained(groups);
  const Time goodbye_by = std::max(grace_end, loop_.now() + kTick);
  Time flush_by = goodbye_by;
  const Messenger& messenger = stack().messenger();
  loop_.locked([&] {
    for (const auto& group : groups) had_failure_ |= group->error() != nullptr;
    // Other hosts may still need what this rank's last calls sent, so a healthy job waits longer.
    const Roster& roster = messenger.roster();
    if (roster.topology().host_count() > 1 && !roster.has_losses() && !had_failure_) {
      const Seconds longest = std::min(host_timeout_, kLongestFlush);
      flush_by = std::max(goodbye_by, deadline_after(loop_.now(), longest));
    }
    if (status_relay_) status_relay_->stop();
    stack().leave();
  });
  Loop::Waiter waiter(loop_);
  waiter.wait([&] { return messenger.failure_detector().may_exit(); }, goodbye_by);
  waiter.wait([&] { return network_->transport().flushed(); }, flush_by);
}

void Runtime::shut_down(bool interruptible) {
  if (in_forked_child() || closing_.exchange(true)) return;
  try {
    if (stack_) leave();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it has left all the same.
  }
  poller_.stop();
  {
    const Loop::Lock access(loop_);
    status_server_.reset();
    join_listener_.reset();
    if (status_relay_) status_relay_->stop();
    if (network_) network_->transport().close();
    poller_.close();
    // make_private() swaps the doorbell's page, and nothing could wake a sleeper on the old one.
    doorbell_.get().wakeup.notify();
    doorbell_.make_private();
    arena_.reset();
  }
  status_responder_.stop();
  if (stack_) stack().stop_threads(interruptible);
  if (trace_file_) finish_trace();
}

void Runtime::end() noexcept {
  try {
    shut_down(/*interruptible=*/false);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): only the trace is lost.
  }
  // A shut_down() that was interrupted, or called by a callback, has left the threads running.
  if (stack_) stack().stop_threads(/*interruptible=*/false);
}

}  // namespace plait
