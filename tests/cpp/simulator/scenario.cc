// Runs one seed. Each rank joins the job, makes batches of random calls, and shrinks its group
// after an error, while faults are injected. The scenario is also the oracle that checks every
// outcome.

#include "simulator/scenario.h"

#include <algorithm>
#include <list>
#include <map>
#include <numeric>
#include <set>

#include "simulator/controller_program.h"
#include "simulator/faults.h"
#include "simulator/plans.h"
#include "simulator/sync_program.h"

namespace plait::sim {
namespace {

using namespace std::chrono_literals;
using Fault = Faults::Fault;

constexpr int kBatches = 4;
constexpr int kShrinks = 3;
// How late a deadline may be noticed.
constexpr Duration kSlack = 2 * kTick;

JobOptions draw_job(Random& random, const ScenarioOptions& wanted) {
  std::vector<int> sizes = wanted.host_sizes;
  if (sizes.empty()) {
    sizes.resize(random.one_in(3) ? 1 : 1 + random.below(wanted.max_hosts));
    for (int& size : sizes) size = 1 + random.below(sizes.size() == 1 ? 6 : 3);
  }
  JobOptions options{.seed = random.next(), .hosts = hosts_of_sizes(sizes)};
  options.timeout = 3s;  // As in a real job, a cut is noticed and judged before a call times out.
  if (random.one_in(3)) random.shuffle(options.hosts);
  options.network.wake_delay = random.pick({1us, 10us, 100us});
  options.network.jitter = random.pick({0us, 40us, 400us});
  options.network.room_bytes = random.pick({1, 2000, 256 << 10});
  options.gateways = !random.one_in(4);
  options.network.may_read_peers = !random.one_in(4);
  if (wanted.damage) options.network.damage_odds = random.pick({30, 300});
  return options;
}

class Scenario final : private Oracle {
 public:
  Scenario(uint64_t seed, const ScenarioOptions& options)
      : seed_(seed),
        random_(seed),
        job_(draw_job(random_, options)),
        states_(job_.size()),
        faults_(job_, random_, options.faults ? random_.pick({0, 0, 1, 1, 1, 2, 3}) : 0, kBatches,
                [this](Rank rank) { return states_[rank].group.get(); }),
        excludes_(random_.one_in(3)) {
    outcome_.setting = "hosts";
    for (const uint64_t host : job_.options().hosts) outcome_.setting += str_format(" {}", host);
    outcome_.setting += faults_.describe();
    Oracle& oracle = *this;
    const Seconds timeout = job_.options().timeout;
    if (random_.one_in(3)) syncs_.emplace(oracle, random_.next(), job_.size(), timeout);
    // A damaged message could leave a worker waiting for ever, as it has no deadline.
    if (random_.one_in(3) && job_.size() > 1 && !options.damage) {
      controller_.emplace(oracle, random_.next(), timeout);
    }
  }

  Outcome run() {
    std::vector<Rank> order(job_.size());
    std::iota(order.begin(), order.end(), 0);
    if (random_.one_in(2)) random_.shuffle(order);
    for (const Rank rank : order) job_.start(job_.describe(rank));
    for (SimRank& rank : job_.ranks()) rank.spawn(run_rank(rank));
    const bool damaged = job_.options().network.damage_odds != 0;
    try {
      const bool ended = job_.run(60s);
      if (damaged) outcome_.problems.clear();
      if (!ended) report_hangs();
      job_.timeline().run_for(1ms);
    } catch (const std::exception& error) {
      outcome_.problems = {str_format("an exception escaped: {}", error.what())};
    }
    if (!damaged) check_the_end();
    outcome_.refusals = job_.network().violations().size();
    outcome_.syncs = syncs_ ? syncs_->passed() : 0;
    outcome_.rpcs = controller_ ? controller_->answered() : 0;
    outcome_.digest = job_.timeline().digest();
    return outcome_;
  }

 private:
  struct RankState {
    std::string doing;
    std::shared_ptr<GroupCore> group;
    std::vector<std::shared_ptr<GroupCore>> subgroups;  // Open until its next batch.
    int other_programs = 0;
    std::list<CallChecker> finished_calls;
    bool has_shrunk = false;  // Or has tried to.
    bool completed = false;
  };

  void begin(SimRank& rank, std::string doing) {
    RankState& state = states_[rank.rank()];
    job_.timeline().note(rank.rank(), state.doing = std::move(doing));
    faults_.on_moment(rank, state.doing == "shrinks");
  }

  void report_violation(const SimRank& rank, std::string_view what,
                        std::string_view problem) override {
    outcome_.problems.push_back(str_format("rank {}, {}: {}", rank.rank(), what, problem));
  }

  // A receive from any source does not fail when a rank leaves on purpose, so it may time out.
  bool timeouts_allowed() const {
    return faults_.timeouts_allowed() || (faults_.exited_early() && any_source_) ||
           victim_is_alone_;
  }

  // A rank that dies after the rest of its host has left may count as unreachable, and so keep the
  // others from a majority.
  void note_exit(Rank rank) {
    const Fault* const fault = faults_.sole_fault();
    if (fault == nullptr || fault->victim == rank || job_[fault->victim].process().ended()) return;
    const std::vector<Rank> host = faults_.ranks_on_host_of(fault->victim);
    victim_is_alone_ |= has_rank(host, rank) && std::ranges::all_of(host, [&](Rank each) {
                          return each == fault->victim || job_[each].exits();
                        });
  }

  void check_error(SimRank& rank, std::string_view what, const Failure& failure) override {
    ++outcome_.errors;
    job_.timeline().note(rank.rank(), failure.text);
    const bool allowed =
        failure.kind == Failure::Kind::timeout
            ? timeouts_allowed()
            : faults_.errors_allowed() &&
                  (failure.kind == Failure::Kind::peer || failure.kind == Failure::Kind::cancelled);
    if (!allowed) report_violation(rank, what, "no fault explains the error: " + failure.text);
  }

  // After one crash, every error of a group names the dead rank and no other.
  void check_blame(const SimRank& rank, GroupCore& group, const Failure& failure) {
    const Fault* const fault = faults_.sole_fault();
    if (fault == nullptr || fault->victim == rank.rank() ||
        (fault->kind != Fault::Kind::crash && fault->kind != Fault::Kind::crash_in_send)) {
      return;
    }
    const std::vector<Rank> failed = group.channel().ranks_of(group.channel().failed_members());
    if (failure.ranks != std::vector{fault->victim}) {
      report_violation(rank, "after one crash", "another rank is blamed: " + failure.text);
    } else if (!failed.empty() && failed != failure.ranks) {
      report_violation(rank, "after one crash", "failed_ranks() gives " + describe_ranks(failed));
    }
  }

  // The time, less the periods for which this rank was stopped.
  static Time own_time(const SimRank& rank) { return rank.now() - rank.process().stalled_in_all(); }

  void check_duration(const SimRank& rank, std::string_view what, Time start, Seconds limit) {
    const Seconds taken = own_time(rank) - start;
    if (taken > limit + kSlack)
      report_violation(rank, what, "it ended only after " + describe(taken));
  }

  // Returns null if the group has not formed.
  Coroutine<std::shared_ptr<GroupCore>> await_group(SimRank& rank,
                                                    std::shared_ptr<PendingGroup> forming,
                                                    const char* what, Seconds limit) {
    const Time start = own_time(rank);
    co_await formed(*forming);
    check_duration(rank, what, start, limit);
    if (forming->failure) check_error(rank, what, *forming->failure);
    co_return forming->group;
  }

  // Returns whether the group is still usable.
  bool check_call(SimRank& rank, GroupCore& group, CallChecker& checker, Time start) {
    const CallPlan& plan = checker.plan();
    const std::optional<Failure>& failure = checker.completion().failure;
    const auto what = [&] { return plan.describe() + " on " + group.channel().title(); };
    ++outcome_.calls;
    if (own_time(rank) - start > group.timeout()) {
      check_duration(rank, what(), start, group.timeout());
    }
    if (const auto problem = checker.check_result()) report_violation(rank, what(), *problem);
    job_.timeline().note(rank.rank(), "ends a call (operation, output)",
                         {static_cast<uint64_t>(plan.operation), checker.final_hash()});
    if (!failure) {
      const GroupId id = group.channel().id();
      if (plan.operation != Operation::send) groups_with_success_.insert(id);
      if (plan.operation != Operation::all_reduce) return true;
      const uint64_t bits = checker.final_hash();
      if (sums_.try_emplace({id, plan.salt}, bits).first->second != bits) {
        report_violation(rank, what(), "another rank has other bits");
      }
      return true;
    }
    if (failure->kind == Failure::Kind::mismatch && plan.mistake != CallPlan::Mistake::none) {
      ++outcome_.mismatches;
      return true;
    }
    check_error(rank, what(), *failure);
    check_blame(rank, group, *failure);
    return false;
  }

  Coroutine<bool> make_calls(SimRank& rank, GroupCore& group, Random random) {
    const Rank self = group.channel().self();
    std::vector<CallPlan> calls = draw_calls(random, group.channel().size());
    reorder(calls, random_);
    std::list<CallChecker> pending;
    for (const CallPlan& plan : calls) {
      if (random_.one_in(4)) co_await rank.sleep(random_.up_to(200us));
      const bool is_send = plan.operation == Operation::send;
      any_source_ |= plan.any_source;
      if (!is_send || plan.root == self) pending.emplace_back(rank, group, plan);
      if (is_send && plan.receiver == self) pending.emplace_back(rank, group, plan, true);
    }
    const Time start = own_time(rank);
    const auto first_ended = [&] {
      return std::ranges::find_if(pending, [](auto& e) { return e.completion().done.load(); });
    };
    bool usable = true;
    while (!pending.empty()) {
      co_await Until([&] { return first_ended() != pending.end(); });
      std::list<CallChecker>& finished_calls = states_[rank.rank()].finished_calls;
      finished_calls.splice(finished_calls.end(), pending, first_ended());
      usable &= check_call(rank, group, finished_calls.back(), start);
    }
    co_return usable;
  }

  // This rank's part of a random division of the group in two, or null if it has not formed.
  Coroutine<std::shared_ptr<GroupCore>> divide(SimRank& rank, GroupCore& group, Random& random) {
    std::vector<Rank> members(group.channel().size());
    std::iota(members.begin(), members.end(), 0);
    random.shuffle(members);
    const auto middle = members.begin() + random.below(std::ssize(members));
    const bool in_first = std::find(members.begin(), middle, group.channel().self()) != middle;
    members.erase(in_first ? middle : members.begin(), in_first ? members.end() : middle);
    if (group.channel().has_left()) co_return nullptr;
    auto part =
        co_await await_group(rank, rank.subgroup(group, members), "subgroup", group.timeout());
    if (part) ++outcome_.subgroups;
    co_return part;
  }

  void close_subgroups(SimRank& rank) {
    for (const auto& part : std::exchange(states_[rank.rank()].subgroups, {})) rank.close(*part);
  }

  // All members draw the same from `random`. Two divisions overlap like a mesh's rows and columns.
  Coroutine<bool> run_batch(SimRank& rank, GroupCore& group, Random random) {
    close_subgroups(rank);
    if (!random.one_in(4)) co_return co_await make_calls(rank, group, random);
    std::vector<std::shared_ptr<GroupCore>>& parts = states_[rank.rank()].subgroups;
    for (int divisions = 1 + random.below(2); divisions > 0; --divisions) {
      auto part = co_await divide(rank, group, random);
      if (!part) co_return false;
      parts.push_back(std::move(part));
    }
    for (const auto& part : parts) {
      const Random calls(random.next() + part->channel().members()[0]);
      if (co_await make_calls(rank, *part, calls)) continue;
      if (random_.one_in(2)) close_subgroups(rank);  // Else its shrink must alert the others.
      co_return false;
    }
    co_return true;
  }

  // Each side of a partition may exclude the other, and a rank may be wrong about who has failed.
  std::vector<Rank> draw_exclusions(GroupCore& group) {
    if (!excludes_) return {};
    const Channel& channel = group.channel();
    std::vector<Rank> members = channel.failed_members();
    if (faults_.timeouts_allowed() && faults_.sole_fault() == nullptr && random_.one_in(2)) {
      members.resize(channel.size());
      std::iota(members.begin(), members.end(), 0);
      random_.shuffle(members);
      members.resize(random_.below(members.size()));
    }
    std::erase(members, channel.self());
    return members;
  }

  SimRank::Program run_side_program(SimRank& rank, SimRank::Program program) {
    co_await program;
    --states_[rank.rank()].other_programs;
    co_return true;
  }

  void start_other_programs(SimRank& rank) {
    states_[rank.rank()].other_programs = (syncs_ ? 1 : 0) + (controller_ ? 1 : 0);
    if (syncs_) rank.spawn(run_side_program(rank, syncs_->run(rank)));
    if (controller_) rank.spawn(run_side_program(rank, controller_->run(rank)));
  }

  SimRank::Program run_rank(SimRank& rank) {
    std::shared_ptr<GroupCore>& group = states_[rank.rank()].group;
    const Seconds timeout = job_.options().timeout;
    begin(rank, "joins");
    group = co_await await_group(rank, rank.joining(), "joining", timeout + 1s);
    if (group) start_other_programs(rank);
    for (int shrinks = 0; group; ++shrinks) {
      const GroupId id = group->channel().id();
      bool usable = true;
      for (int batch = 0; batch < kBatches && usable; ++batch) {
        begin(rank, "begins a batch");
        const Random random(hash_mix(seed_ + batch, static_cast<uint64_t>(id)));
        usable = co_await run_batch(rank, *group, random);
      }
      states_[rank.rank()].completed = usable;
      if (usable || shrinks == kShrinks) break;
      begin(rank, "shrinks");
      states_[rank.rank()].has_shrunk = true;
      // Each timeout may leave out one more member.
      const auto survivors =
          co_await await_group(rank, rank.shrink(*group, draw_exclusions(*group)), "shrink",
                               (timeout + 500ms) * group->channel().size());
      rank.close(*group);
      group = survivors;
      if (!group) break;
      ++outcome_.shrinks;
      parents_[group->channel().id()] = id;
    }
    if (const int& others = states_[rank.rank()].other_programs; others != 0) {
      states_[rank.rank()].doing = "syncs or serves";
      close_subgroups(rank);
      if (group) rank.close(*group);
      co_await Until([&] { return others == 0; });
    }
    job_.timeline().note(rank.rank(), "exits");
    states_[rank.rank()].doing.clear();
    rank.exit();
    note_exit(rank.rank());
    co_return true;
  }

  void report_hangs() {
    for (const SimRank& rank : job_.ranks()) {
      if (!rank.finished()) report_violation(rank, states_[rank.rank()].doing, "it hangs");
    }
  }

  bool descends(GroupId group, GroupId ancestor) const {
    while (group != ancestor && parents_.contains(group)) group = parents_.at(group);
    return group == ancestor;
  }

  // The survivors of one crash must recover, and so must a majority from which one host is cut off.
  bool must_recover(Rank rank) const {
    const Fault* const fault = faults_.sole_fault();
    if (fault == nullptr || fault->victim == rank) return false;
    if (fault->kind != Fault::Kind::cut && fault->kind != Fault::Kind::vanish) {
      return !timeouts_allowed();
    }
    const std::vector<Rank> host = faults_.ranks_on_host_of(fault->victim);
    const auto is_healthy = [&](Rank each) { return !std::ranges::binary_search(host, each); };
    // Ranks that have finished their program without an error have left, and do not vote.
    size_t voters = 0;
    for (Rank each = 0; each < job_.size(); ++each) {
      if (is_healthy(each) && states_[each].has_shrunk) ++voters;
    }
    return !fault->other_end && voters > host.size() && is_healthy(rank);
  }

  void check_the_end() {
    for (SimRank& rank : job_.ranks()) {
      const RankState& state = states_[rank.rank()];
      for (const CallChecker& checker : state.finished_calls) {
        if (checker.output_hash() == checker.final_hash()) continue;
        report_violation(rank, checker.plan().describe(), "its output changed after it had ended");
      }
      if (!faults_.errors_allowed() && (!state.completed || !rank.warnings().empty())) {
        report_violation(rank, "without a fault",
                         state.completed ? rank.warnings()[0] : "it stopped");
      }
      if (must_recover(rank.rank()) && !state.completed) {
        report_violation(rank, "after one fault", "it did not recover");
      }
    }
    for (const auto& [a, unused] : parents_) {
      for (const auto& [b, also_unused] : parents_) {
        if (a < b && groups_with_success_.contains(a) && groups_with_success_.contains(b) &&
            !descends(a, b) && !descends(b, a)) {
          outcome_.problems.emplace_back("two parts of the job both went on");
        }
      }
    }
    for (const std::string& text : job_.network().violations()) outcome_.problems.push_back(text);
  }

  const uint64_t seed_;
  Random random_;
  Job job_;
  std::vector<RankState> states_;
  Faults faults_;
  const bool excludes_;  // Whether ranks exclude others in their shrinks.
  std::optional<SyncProgram> syncs_;
  std::optional<ControllerProgram> controller_;
  bool any_source_ = false;
  std::map<std::pair<GroupId, uint64_t>, uint64_t> sums_;  // Output hashes, by group and salt.
  std::map<GroupId, GroupId> parents_;                     // Of the groups that shrink() made.
  std::set<GroupId> groups_with_success_;                  // Where a collective has succeeded.
  Outcome outcome_;
  bool victim_is_alone_ = false;
};

}  // namespace

Outcome run_scenario(uint64_t seed, const ScenarioOptions& options) {
  return Scenario(seed, options).run();
}

}  // namespace plait::sim
