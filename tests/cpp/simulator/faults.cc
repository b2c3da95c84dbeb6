#include "simulator/faults.h"

#include <algorithm>
#include <array>
#include <utility>

namespace plait::sim {

Faults::Faults(Job& job, Random& random, int count, int moments,
               std::function<GroupCore*(Rank)> group_of)
    : job_(job), random_(random), group_of_(std::move(group_of)), moments_(job.size()) {
  using Kind = Fault::Kind;
  while (std::ssize(faults_) < count) {
    Fault& fault = faults_.emplace_back(
        Fault{random_.pick({Kind::pause, Kind::stall, Kind::crash, Kind::crash, Kind::crash_in_send,
                            Kind::exit, Kind::abort, Kind::cut, Kind::cut, Kind::cut, Kind::cut,
                            Kind::vanish}),
              random_.below(job_.size()), random_.one_in(12) ? 0 : 1 + random_.below(moments),
              random_.up_to(random_.pick({2, 10, 40}) * job_.options().network.wake_delay)});
    fault.when_shrinking = faults_.size() > 1 && random_.one_in(2);
    if (fault.when_shrinking && random_.one_in(2)) fault.delay = {};
    if (fault.kind != Kind::cut) continue;
    fault.cut = random_.pick({Cut::silent, Cut::one_way, Cut::resets, Cut::large_packets});
    if (random_.one_in(3)) fault.other_end = random_.below(job_.size());
  }
}

std::string Faults::describe() const {
  constexpr std::array kKinds = {"pause", "stall", "crash", "crash in a send",
                                 "exit",  "abort", "cut",   "vanishing host"};
  constexpr std::array kCuts = {"", "one-way ", "resetting ", "large-packet "};
  std::string text;
  for (const Fault& fault : faults_) {
    text +=
        str_format("; {}{} of rank {}{}{}", kCuts[static_cast<size_t>(fault.cut)],
                   kKinds[static_cast<size_t>(fault.kind)], fault.victim,
                   fault.other_end ? str_format(" from rank {}", *fault.other_end) : "",
                   fault.when_shrinking ? " in shrink" : str_format(" at moment {}", fault.moment));
  }
  return text;
}

void Faults::on_moment(SimRank& rank, bool shrinking) {
  const int moment = moments_[rank.rank()]++;
  for (const Fault& fault : faults_) {
    const bool due = fault.when_shrinking ? shrinking : fault.moment == moment;
    if (fault.victim != rank.rank() || !due) continue;
    job_.timeline().after(fault.delay, [this, &fault, &rank] { inject(fault, rank); });
  }
}

std::vector<Rank> Faults::ranks_on_host_of(Rank rank) const {
  const std::vector<uint64_t>& hosts = job_.options().hosts;
  std::vector<Rank> ranks;
  for (Rank other = 0; other < job_.size(); ++other) {
    if (hosts[other] == hosts[rank]) ranks.push_back(other);
  }
  return ranks;
}

void Faults::cut(const Fault& fault) {
  const std::vector<Rank> host = ranks_on_host_of(fault.victim);
  if (!fault.other_end || ranks_on_host_of(*fault.other_end) == host)
    return job_.isolate(host, fault.cut);
  for (const Rank rank : host) {
    for (const Rank other : ranks_on_host_of(*fault.other_end)) {
      job_.network().cut(job_[rank].transport(), job_[other].transport(), fault.cut);
    }
  }
}

void Faults::inject(const Fault& fault, SimRank& victim) {
  using namespace std::chrono_literals;
  using Kind = Fault::Kind;
  const Kind kind = fault.kind;
  if (victim.process().ended()) return;
  const std::vector<Rank> host = ranks_on_host_of(victim.rank());
  GroupCore* const group = group_of_(victim.rank());
  if (kind == Kind::pause) return victim.process().stall(random_.up_to(300ms));
  if (kind == Kind::abort && group == nullptr) return;
  if (kind == Kind::cut && std::ssize(host) == job_.size()) return;
  errors_allowed_ = true;
  // The others can only time out on a rank that ends before it has applied.
  at_start_ |= std::ranges::min(moments_) <= 1;
  timeouts_allowed_ |=
      at_start_ || kind == Kind::stall || kind == Kind::cut || kind == Kind::vanish;
  job_.timeline().note(victim.rank(), "meets fault", {static_cast<uint64_t>(kind)});
  if (kind == Kind::stall) {
    victim.process().stall(1500ms + random_.up_to(4s));
  } else if (kind == Kind::crash) {
    victim.transport().crash();
  } else if (kind == Kind::crash_in_send) {
    victim.transport().crash_after_sends(random_.below(random_.pick({1, 4}) * job_.size()));
  } else if (kind == Kind::exit) {
    victim.exit();
    exited_early_ = true;
  } else if (kind == Kind::abort) {
    victim.loop().locked([&] { group->channel().fail({Failure::Kind::cancelled, "aborted"}); });
  } else {
    cut(fault);
    if (kind == Kind::cut) return;
    for (const Rank rank : host) job_[rank].transport().crash();
  }
}

}  // namespace plait::sim
