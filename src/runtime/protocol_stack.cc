#include "runtime/node.h"

#include <algorithm>

#include "engine/scheduler.h"
#include "runtime/placement.h"

namespace plait {

Failure context_closed() { return {Failure::Kind::cancelled, "the context is closed"}; }

ContextServices::ContextServices(Messenger& messenger, Resolver& resolver, Pool& pool, Trace& trace,
                                 const NodeOptions& options)
    : engine(pool, options.engine),
      services{messenger, resolver, pool, engine, trace, options.tuning} {
  detail::Scheduler::of(engine).set_trace(trace);
  detail::Scheduler::of(engine).set_loop(messenger.loop());
}

Node::Node(Loop& loop, Transport& transport, Rank rank, NodeOptions options)
    : options_(std::move(options)),
      trace_(options_.trace_events),
      messenger_(loop, transport, rank),
      resolver_(messenger_) {
  loop.pending().set_rank(rank);
  loop.pending().set_warnings(options_.warnings);
  loop.pending().set_trace(trace_.on() ? &trace_ : nullptr);
}

std::shared_ptr<Forming> Node::begin_forming() const {
  messenger_.loop().assert_held();
  if (left_) context_closed().raise();
  return std::make_shared<Forming>();
}

OnFormed Node::answer(std::shared_ptr<Forming> forming, Seconds group_timeout, bool timed_from_now,
                      const Services* services) {
  const Time asked = messenger_.loop().now();
  return [=, this, forming = std::move(forming)](Formed outcome) {
    if (auto* const membership = std::get_if<Membership>(&outcome)) {
      const Services& used = services != nullptr ? *services : start_services();
      const Time ready_by =
          deadline_after(timed_from_now ? asked : messenger_.loop().now(), group_timeout);
      forming->group =
          std::make_shared<GroupCore>(used, std::move(*membership), group_timeout, ready_by);
      groups_.push_back(forming->group);
    } else {
      forming->failure = std::get<Failure>(std::move(outcome));
    }
    forming->answered.store(true, std::memory_order_release);
  };
}

const Services& Node::start_services() {
  wait_probe_.on_world_formed();
  const Placement placement(messenger_.roster()[messenger_.rank()], messenger_.roster());
  if (options_.may_spin) messenger_.loop().set_spin_policy(placement.spin_policy);
  pool_.emplace(PoolOptions{.threads = options_.threads > 0 ? options_.threads : placement.threads,
                            .ranks_on_host = placement.sharers,
                            .rank_on_host = placement.sharer_index});
  return contexts_.emplace_back(make_services())->services;
}

std::shared_ptr<ContextServices> Node::make_services() {
  return std::make_shared<ContextServices>(messenger_, resolver_, *pool_, trace_, options_);
}

std::shared_ptr<ContextServices> Node::world_services() {
  const Loop::Access access(messenger_.loop());
  return contexts_.front();
}

std::shared_ptr<ContextServices> Node::add_services() {
  std::shared_ptr<ContextServices> added = make_services();
  const Loop::Access access(messenger_.loop());
  contexts_.push_back(added);
  return added;
}

// A loop that has failed keeps its groups, and so their services too.
void Node::remove_services(const ContextServices& services) noexcept {
  messenger_.loop().locked_noexcept(
      [&] { std::erase_if(contexts_, [&](const auto& each) { return each.get() == &services; }); });
}

std::shared_ptr<Forming> Node::join(Process self, const std::string& leader_address,
                                    Seconds timeout) {
  auto forming = begin_forming();
  admission_.emplace(messenger_, resolver_, std::move(self), leader_address, timeout,
                     answer(forming, timeout, true, nullptr));
  forming->cancel = [this](const Failure& failure) { admission_->cancel(failure); };
  return forming;
}

std::shared_ptr<Forming> Node::form(GroupRequest request, Seconds timeout,
                                    const Services& services) {
  auto forming = begin_forming();
  const uint64_t ticket =
      resolver_.form(std::move(request), timeout, answer(forming, timeout, true, &services));
  forming->cancel = [this, ticket](const Failure& failure) { resolver_.cancel(ticket, failure); };
  return forming;
}

std::shared_ptr<Forming> Node::shrink(GroupCore& group, const std::vector<Rank>& exclude,
                                      std::string name, Seconds timeout) {
  auto forming = begin_forming();
  const std::string title = group.channel().title();
  if (group.closed()) throw CancelledError("shrink: " + title + " is closed");
  if (group.shrink().running()) throw ArgumentError("shrink: another thread shrinks " + title);
  group.shrink().start(exclude, std::move(name), timeout,
                       answer(forming, group.timeout(), false, &group.services()));
  forming->cancel = [&group](const Failure& failure) { group.shrink().cancel(failure); };
  return forming;
}

void Node::add_role(const std::string& role) {
  if (role_.find(role) == std::string::npos) role_ += (role_.empty() ? "" : ", ") + role;
}

void Node::close(GroupCore& group, bool with_context) {
  messenger_.loop().assert_held();
  group.close(with_context);
  std::erase_if(groups_, [&](const auto& open) { return open.get() == &group; });
}

void Node::leave() {
  messenger_.loop().assert_held();
  if (std::exchange(left_, true)) return;
  if (admission_) admission_->cancel(context_closed());
  resolver_.cancel_all(context_closed());
  cluster_sync_.cancel(context_closed());
  orders_.cancel(context_closed());
  // First, so that the peers take what follows for the end of this rank's part in the job.
  messenger_.say_goodbye();
  for (const auto& group : groups_) group->close();
  groups_.clear();
}

void Node::abandon(const Failure& failure) {
  left_ = true;
  for (const auto& group : groups_) group->abandon(failure);
  for (const auto& context : contexts_) context->services.finish_all(failure);
}

void Node::stop_threads(bool interruptible) {
  if (!pool_) return;
  // From the last, so that none is passed over if another thread removes one meanwhile.
  for (size_t index = SIZE_MAX;;) {
    std::shared_ptr<ContextServices> context;
    {
      const Loop::Access access(messenger_.loop());
      index = std::min(index, contexts_.size());
      if (index == 0) break;
      context = contexts_[--index];
    }
    detail::Scheduler::of(context->engine).shutdown(interruptible);
  }
  try {
    pool_->shutdown();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its destructor ends them.
  }
}

}  // namespace plait
