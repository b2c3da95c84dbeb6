#include "simulator/growing_job.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "collective/call_builder.h"

namespace plait::sim {
namespace {

constexpr Seconds kFormingTime{1};

std::string address_in_world(int world, Rank rank) { return str_format("world{}.{}", world, rank); }

}  // namespace

GrowingProcess::GrowingProcess(GrowingJob& job, int id, uint64_t host, SimRank* first)
    : job_(job), id_(id), host_(host) {
  if (first != nullptr) {
    attach(*first);
    group_ = {first, first->joining()->group};
  }
  job_.job_.timeline().after({}, [this] { poll(); });
}

void GrowingProcess::attach(SimRank& rank) {
  ranks_.push_back(&rank);
  rank.set_after_programs([this] { poll(); });
}

void GrowingProcess::poll() {
  Timeline& timeline = job_.job_.timeline();
  const auto has_crashed = [](SimRank* rank) { return rank->process().ended() && !rank->exits(); };
  while (alive_ && timeline.now() >= stalled_until_) {
    if (std::ranges::any_of(ranks_, has_crashed)) return crash();
    if (!program_.poll()) return;
    if (program_.done()) program_.result();
  }
}

void GrowingProcess::crash() {
  alive_ = false;
  for (SimRank* const rank : ranks_) rank->transport().crash();
}

// The other stacks of the process end a moment later.
void GrowingProcess::crash_after_sends(int sends) {
  if (!ranks_.empty()) ranks_.back()->transport().crash_after_sends(sends);
  if (group_) group_->rank->transport().crash_after_sends(sends);
  job_.job_.timeline().after(std::chrono::milliseconds(1), [this] { crash(); });
}

void GrowingProcess::stall(Duration duration) {
  Timeline& timeline = job_.job_.timeline();
  stalled_until_ = std::max(stalled_until_, timeline.now()) + duration;
  for (SimRank* const rank : ranks_) rank->process().stall(duration);
  timeline.at(stalled_until_, [this] { poll(); });
}

GrowingProcess::Task GrowingProcess::sleep(Duration duration) {
  Timeline& timeline = job_.job_.timeline();
  const Time end = timeline.now() + duration;
  timeline.at(end, [this] { poll(); });
  co_await Until([&] { return timeline.now() >= end; });
  co_return true;
}

// The bitwise OR of all members' values. Nothing if the call fails.
Coroutine<std::optional<uint64_t>> GrowingProcess::combine(Handle group, uint64_t value,
                                                           Seconds timeout) {
  uint64_t& data = *new (group.rank->process().memory().allocate(sizeof(value), /*shared=*/false))
                       uint64_t(value);
  const Channel& channel = group.core->channel();
  Call call(Operation::all_reduce);
  CallBuilder(call, channel.self(), channel.size())
      .all_reduce(Array(&data, 1, DataType::int64), ReduceOp::bor);
  const auto completion = group.core->submitter().submit(std::move(call), timeout);
  co_await ended(*completion);
  co_return completion->failure ? std::nullopt : std::optional(data);
}

GrowingProcess::Task GrowingProcess::run() {
  for (int steps = 0;; ++steps) {
    if (!group_) {
      co_await join();
      continue;
    }
    const bool stepped = co_await step();
    if (!stepped) {
      co_await replace();
    } else {
      co_await grow();
    }
    // Quick steps would only cost time once the faults are over.
    co_await sleep(std::chrono::microseconds(100) * (1 << std::min(steps, 12)));
  }
}

GrowingProcess::Task GrowingProcess::step() {
  job_.on_phase_(*this, Phase::stepping);
  const auto done = co_await combine(*group_, 0, group_->core->timeout());
  job_.job_.timeline().note(group_->rank->process().id(), "steps (success, members)",
                            {done.has_value(), group_->core->channel().members().size()});
  stepped_with_ = done ? group_->core->channel().size() : 0;
  if (done) job_.on_step(job_.key_of(*group_->rank, *group_->core));
  co_return done.has_value();
}

Coroutine<std::optional<GrowingProcess::Handle>> GrowingProcess::form(
    Offer offer, std::function<bool()> give_up) {
  job_.on_phase_(*this, Phase::forming);
  SimRank& rank = job_.start_rank(*this, offer.rank, offer.size, offer.world);
  const PendingGroup& forming = *rank.joining();
  co_await Until(
      [&] { return forming.done() || (give_up() && rank.stack().messenger().roster().empty()); });
  if (forming.done() && !forming.failure) co_return Handle{&rank, forming.group};
  rank.exit();
  co_return std::nullopt;
}

void GrowingProcess::close_world(std::optional<Handle>& group) {
  if (group) group->rank->exit();
  group.reset();
}

GrowingProcess::Task GrowingProcess::join() {
  co_await Until([this] { return offer_.has_value(); });
  const auto never = [] { return false; };
  std::optional<Handle> world = co_await form(*offer_, never);
  if (world) {
    job_.on_phase_(*this, Phase::confirming);
    const auto confirmed = co_await combine(*world, 0, 4 * kFormingTime);
    if (confirmed) group_ = std::exchange(world, std::nullopt);
  }
  close_world(world);
  offer_.reset();
  co_return true;
}

GrowingProcess::Task GrowingProcess::grow() {
  uint64_t seen = 0;
  for (const GrowingProcess& process : job_.processes_) {
    if (process.is_waiting() && job_.reaches(*this, process)) seen |= uint64_t{1} << process.id();
  }
  if (seen != 0) job_.on_phase_(*this, Phase::gathering);
  const Handle old = *group_;
  const auto waiting = co_await combine(old, seen, old.core->timeout());
  if (waiting == 0) co_return true;

  const Channel& channel = old.core->channel();
  const uint64_t own_ticket = waiting && channel.self() == 0 ? job_.worlds_++ : 0;
  const auto ticket = co_await combine(old, own_ticket, old.core->timeout());
  if (waiting && ticket) {
    const int size = channel.size() + std::popcount(*waiting);
    const int world = static_cast<int>(*ticket);
    Rank next = channel.size();
    for (GrowingProcess& process : job_.processes_) {
      if ((*waiting >> process.id() & 1) == 0) continue;
      const Rank rank = next++;
      if (rank % channel.size() != channel.self()) continue;
      if (!process.is_waiting() || !job_.reaches(*this, process)) continue;
      process.offer_ = {rank, size, world};
      job_.job_.timeline().after(job_.job_.options().network.latency,
                                 [&process] { process.poll(); });
    }
    const auto has_failed = [&channel] { return channel.has_failed(); };
    const Offer own{channel.self(), size, world};
    grown_ = co_await form(own, has_failed);
  }
  if (grown_) {
    job_.parents_[job_.key_of(*grown_->rank, *grown_->core)] = job_.key_of(*old.rank, *old.core);
  }
  co_return co_await replace();
}

GrowingProcess::Task GrowingProcess::replace() {
  stepped_with_ = 0;
  const Handle old = *group_;
  std::shared_ptr<PendingGroup> pending;
  do {
    job_.on_phase_(*this, Phase::shrinking);
    old.rank->loop().locked([&] {
      pending = old.rank->stack().shrink(*old.core, /*exclude=*/{}, "world", old.core->timeout());
      old.core->shrink().exclude_late();
      if (grown_) old.core->shrink().vote_to_grow();
    });
    co_await formed(*pending);
  } while (pending->failure && pending->failure->kind == Failure::Kind::timeout);
  old.rank->close(*old.core);
  job_.job_.timeline().note(old.rank->process().id(),
                            pending->failure ? pending->failure->text : "has shrunk");

  if (pending->failure) {
    ++job_.returns_;
    close_world(grown_);
    if (old.rank == ranks_.front()) group_.reset();  // A process keeps its first context.
    close_world(group_);
  } else if (!Shrink::grows(pending->group->channel().id())) {
    group_->core = pending->group;
    job_.parents_[job_.key_of(*old.rank, *group_->core)] = job_.key_of(*old.rank, *old.core);
    close_world(grown_);
  } else {
    old.rank->close(*pending->group);
    if (old.rank != ranks_.front()) old.rank->exit();
    group_ = std::exchange(grown_, std::nullopt).value();
    job_.grown_worlds_.insert(job_.world_of_.at(group_->rank));
    job_.on_phase_(*this, Phase::confirming);
    co_await combine(*group_, 0, old.core->timeout());
  }
  co_return true;
}

GrowingJob::GrowingJob(const JobOptions& options, OnPhase on_phase)
    : job_(options), on_phase_(std::move(on_phase)) {
  job_.form_world();
  for (SimRank& rank : job_.ranks()) {
    world_of_[&rank] = 0;
    processes_.emplace_back(*this, rank.rank(), options.hosts[rank.rank()], &rank);
  }
}

GrowingProcess& GrowingJob::add_newcomer(uint64_t host) {
  return processes_.emplace_back(*this, static_cast<int>(processes_.size()), host, nullptr);
}

void GrowingJob::cut(uint64_t host, Cut cut, Duration duration) {
  cuts_.push_back({host, cut, job_.timeline().now() + duration});
  for (SimRank& a : job_.ranks()) {
    for (SimRank& b : job_.ranks()) {
      if (a.process().host() != host || b.process().host() == host) continue;
      if (world_of_.at(&a) == world_of_.at(&b))
        job_.network().cut(a.transport(), b.transport(), cut);
    }
  }
}

bool GrowingJob::reaches(const GrowingProcess& a, const GrowingProcess& b) {
  return std::ranges::none_of(cuts_, [&](const HostCut& cut) {
    return job_.timeline().now() < cut.until && (a.host() == cut.host) != (b.host() == cut.host);
  });
}

SimRank& GrowingJob::start_rank(GrowingProcess& process, Rank rank, int size, int world) {
  Process self{
      .rank = rank, .pid = 1000 + process.id(), .world_size = size, .host_id = process.host()};
  self.host_name = str_format("host{}", process.host());
  self.address = address_in_world(world, rank);
  self.core_mask = {1};
  SimRank& started = job_.ranks().emplace_back(job_, self, address_in_world(world, 0), kFormingTime,
                                               100 * world + rank);
  world_of_[&started] = world;
  process.attach(started);
  for (const HostCut& cut : cuts_) {
    for (SimRank& other : job_.ranks()) {
      const bool is_inside = process.host() == cut.host;
      if (job_.timeline().now() >= cut.until || world_of_.at(&other) != world ||
          is_inside == (other.process().host() == cut.host)) {
        continue;
      }
      job_.network().cut((is_inside ? started : other).transport(),
                         (is_inside ? other : started).transport(), cut.cut);
    }
  }
  return started;
}

GrowingJob::GroupKey GrowingJob::key_of(const SimRank& rank, GroupCore& group) const {
  return {world_of_.at(&rank), group.channel().id()};
}

bool GrowingJob::descends(GroupKey group, GroupKey ancestor) const {
  for (; group != ancestor; group = parents_.at(group)) {
    if (!parents_.contains(group)) return false;
  }
  return true;
}

// One job means that the groups which make steps form one line of descent.
void GrowingJob::on_step(GroupKey group) {
  if (!stepped_.insert(group).second) return;
  for (const GroupKey& other : stepped_) {
    if (descends(group, other) || descends(other, group)) continue;
    problems_.push_back(str_format("two jobs: groups of worlds {} and {} both make steps",
                                   other.first, group.first));
  }
}

}  // namespace plait::sim
