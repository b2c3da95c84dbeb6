// Wires one rank's protocols together, starts forming and shrinking groups, and keeps the lists of
// open groups and of the contexts' engines. The event loop's lock guards all of it. Callers hold
// that lock, except where protocol_stack.h says otherwise.

#include "runtime/protocol_stack.h"

#include <algorithm>

#include "engine/scheduler.h"
#include "runtime/cpu_share.h"

namespace plait {

Failure context_closed() { return {Failure::Kind::cancelled, "the context is closed"}; }

ContextServices::ContextServices(Messenger& messenger, GroupResolver& resolver, Pool& pool,
                                 Trace& trace, const StackOptions& options, Engine* borrowed)
    : services{
          messenger, resolver,
          pool,      borrowed != nullptr ? *borrowed : own_engine.emplace(pool, options.engine),
          trace,     options.tuning} {
  if (!own_engine) return;
  detail::Scheduler::of(*own_engine).set_trace(trace);
  detail::Scheduler::of(*own_engine).set_loop(messenger.loop());
}

ProtocolStack::ProtocolStack(Loop& loop, Transport& transport, ProcessId rank, StackOptions options)
    : options_(std::move(options)),
      trace_(options_.trace_events),
      messenger_(loop, transport, rank),
      resolver_(messenger_) {
  loop.pending().set_rank(rank);
  loop.pending().set_warnings(options_.warnings);
  loop.pending().set_trace(trace_.on() ? &trace_ : nullptr);
}

std::shared_ptr<PendingGroup> ProtocolStack::new_pending_group() const {
  messenger_.loop().assert_held();
  if (left_) context_closed().raise();
  return std::make_shared<PendingGroup>();
}

OnFormed ProtocolStack::on_formed(std::shared_ptr<PendingGroup> pending, Seconds group_timeout,
                                  bool timed_from_now, const GroupServices* services) {
  const Time asked = messenger_.loop().now();
  return [=, this, pending = std::move(pending)](Formed outcome) {
    if (auto* const membership = std::get_if<Membership>(&outcome)) {
      const GroupServices& used = services != nullptr ? *services : start_services();
      const Time ready_by =
          deadline_after(timed_from_now ? asked : messenger_.loop().now(), group_timeout);
      pending->group =
          std::make_shared<GroupCore>(used, std::move(*membership), group_timeout, ready_by);
      groups_.push_back(pending->group);
    } else {
      pending->failure = std::get<Failure>(std::move(outcome));
    }
    pending->resolved.store(true, std::memory_order_release);
  };
}

const GroupServices& ProtocolStack::start_services() {
  wait_probe_.on_world_formed();
  const CpuShare cpu_share(messenger_.roster().self(), messenger_.roster().processes());
  if (options_.may_spin) messenger_.loop().set_spin_policy(cpu_share.spin_policy);
  pool_.emplace(PoolOptions{.threads = options_.threads > 0 ? options_.threads : cpu_share.threads,
                            .ranks_on_host = cpu_share.sharers,
                            .rank_on_host = cpu_share.sharer_index});
  contexts_.push_back(std::make_shared<ContextServices>(messenger_, resolver_, *pool_, trace_,
                                                        options_, options_.world_engine));
  return contexts_.back()->services;
}

std::shared_ptr<ContextServices> ProtocolStack::world_services() {
  const Loop::Lock access(messenger_.loop());
  return contexts_.front();
}

std::shared_ptr<ContextServices> ProtocolStack::add_services() {
  auto added = std::make_shared<ContextServices>(messenger_, resolver_, *pool_, trace_, options_);
  const Loop::Lock access(messenger_.loop());
  contexts_.push_back(added);
  return added;
}

// A loop that has failed keeps its groups, and so their services too.
void ProtocolStack::remove_services(const ContextServices& services) noexcept {
  messenger_.loop().locked_noexcept(
      [&] { std::erase_if(contexts_, [&](const auto& each) { return each.get() == &services; }); });
}

std::shared_ptr<PendingGroup> ProtocolStack::join(Process self, const std::string& leader_address,
                                                  Seconds timeout) {
  auto pending = new_pending_group();
  admission_.emplace(messenger_, resolver_, std::move(self), leader_address, options_.world_name,
                     timeout,
                     on_formed(pending, timeout, /*timed_from_now=*/true, /*services=*/nullptr));
  pending->cancel = [this](const Failure& failure) { admission_->cancel(failure); };
  return pending;
}

std::shared_ptr<PendingGroup> ProtocolStack::form(GroupRequest request, Seconds timeout,
                                                  const GroupServices& services) {
  auto pending = new_pending_group();
  const uint64_t id = resolver_.form(
      std::move(request), timeout, on_formed(pending, timeout, /*timed_from_now=*/true, &services));
  pending->cancel = [this, id](const Failure& failure) { resolver_.cancel(id, failure); };
  return pending;
}

std::shared_ptr<PendingGroup> ProtocolStack::shrink(GroupCore& group,
                                                    const std::vector<Rank>& exclude,
                                                    std::string name, Seconds timeout) {
  auto pending = new_pending_group();
  const std::string title = group.channel().title();
  if (group.closed()) throw CancelledError("shrink: " + title + " is closed");
  if (group.shrink().running()) throw ArgumentError("shrink: another thread shrinks " + title);
  group.shrink().start(
      exclude, std::move(name), timeout,
      on_formed(pending, group.timeout(), /*timed_from_now=*/false, &group.services()));
  pending->cancel = [&group](const Failure& failure) { group.shrink().cancel(failure); };
  return pending;
}

void ProtocolStack::add_role(const std::string& role) {
  if (role_.find(role) == std::string::npos) role_ += (role_.empty() ? "" : ", ") + role;
}

void ProtocolStack::close(GroupCore& group, bool with_context) {
  messenger_.loop().assert_held();
  group.close(with_context);
  std::erase_if(groups_, [&](const auto& open) { return open.get() == &group; });
}

void ProtocolStack::leave() {
  messenger_.loop().assert_held();
  if (std::exchange(left_, true)) return;
  if (admission_) admission_->cancel(context_closed());
  resolver_.cancel_all(context_closed());
  cluster_sync_.cancel(context_closed());
  controller_rpc_.cancel(context_closed());
  // The goodbye goes first, so that peers see this rank leave the job and not merely its groups.
  messenger_.failure_detector().say_goodbye();
  for (const auto& group : groups_) group->close();
  groups_.clear();
}

void ProtocolStack::abandon(const Failure& failure) {
  left_ = true;
  for (const auto& group : groups_) group->abandon(failure);
  for (const auto& context : contexts_) context->services.finish_all(failure);
}

void ProtocolStack::stop_threads(bool interruptible) {
  if (!pool_) return;
  // A shutdown blocks, so it runs without the lock. Going backwards skips no context if another
  // thread removes one meanwhile.
  for (size_t index = SIZE_MAX;;) {
    std::shared_ptr<ContextServices> context;
    {
      const Loop::Lock access(messenger_.loop());
      index = std::min(index, contexts_.size());
      if (index == 0) break;
      context = contexts_[--index];
    }
    if (context->own_engine) detail::Scheduler::of(*context->own_engine).shutdown(interruptible);
  }
  try {
    pool_->shutdown();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): ~Pool ends the threads.
  }
}

}  // namespace plait
