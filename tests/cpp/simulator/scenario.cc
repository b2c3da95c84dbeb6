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

JobOptions draw_job(Random& random, const ScenarioOptions& wishes) {
  std::vector<int> sizes = wishes.site_sizes;
  if (sizes.empty()) {
    sizes.resize(random.one_in(3) ? 1 : 1 + random.below(wishes.max_sites));
    for (int& size : sizes) size = 1 + random.below(sizes.size() == 1 ? 6 : 3);
  }
  JobOptions options{.seed = random.next(), .sites = sites_of_sizes(sizes)};
  options.timeout = 3s;  // As in a real job, a cut is noticed and judged before a call times out.
  if (random.one_in(3)) random.shuffle(options.sites);
  options.network.wake_delay = random.pick({1us, 10us, 100us});
  options.network.jitter = random.pick({0us, 40us, 400us});
  options.network.room_bytes = random.pick({1, 2000, 256 << 10});
  options.gateways = !random.one_in(4);
  options.network.may_read_peers = !random.one_in(4);
  if (wishes.damage) options.network.damage_odds = random.pick({30, 300});
  return options;
}

class Scenario final : private Referee {
 public:
  Scenario(uint64_t seed, const ScenarioOptions& options)
      : seed_(seed),
        random_(seed),
        job_(draw_job(random_, options)),
        players_(job_.size()),
        faults_(job_, random_, options.faults ? random_.pick({0, 0, 1, 1, 1, 2, 3}) : 0, kBatches,
                [this](Rank rank) { return players_[rank].group.get(); }),
        excludes_(random_.one_in(3)) {
    outcome_.setting = "sites";
    for (const uint64_t site : job_.options().sites) outcome_.setting += concat(' ', site);
    outcome_.setting += faults_.describe();
    Referee& referee = *this;
    const Seconds timeout = job_.options().timeout;
    if (random_.one_in(3)) syncs_.emplace(referee, random_.next(), job_.size(), timeout);
    // A damaged message could leave a worker waiting for ever, as it has no deadline.
    if (random_.one_in(3) && job_.size() > 1 && !options.damage) {
      controller_.emplace(referee, random_.next(), timeout);
    }
  }

  Outcome run() {
    std::vector<Rank> order(job_.size());
    std::iota(order.begin(), order.end(), 0);
    if (random_.one_in(2)) random_.shuffle(order);
    for (const Rank rank : order) job_.start(job_.describe(rank));
    for (SimRank& rank : job_.ranks()) rank.spawn(play(rank));
    const bool damaged = job_.options().network.damage_odds != 0;
    try {
      const bool ended = job_.run(60s);
      if (damaged) outcome_.problems.clear();
      if (!ended) report_hangs();
      job_.timeline().run_for(1ms);
    } catch (const std::exception& error) {
      outcome_.problems = {concat("an exception escaped: ", error.what())};
    }
    if (!damaged) check_the_end();
    outcome_.refusals = job_.network().complaints().size();
    outcome_.syncs = syncs_ ? syncs_->passed() : 0;
    outcome_.orders = controller_ ? controller_->answered() : 0;
    outcome_.digest = job_.timeline().digest();
    return outcome_;
  }

 private:
  struct Player {
    std::string doing;
    std::shared_ptr<GroupCore> group;
    std::vector<std::shared_ptr<GroupCore>> subgroups;  // Open until its next batch.
    int other_programs = 0;
    std::list<Exercise> settled;
    bool has_shrunk = false;  // Or has tried to.
    bool completed = false;
  };

  void begin(SimRank& rank, std::string doing) {
    Player& player = players_[rank.rank()];
    job_.timeline().note(rank.rank(), player.doing = std::move(doing));
    faults_.on_moment(rank, player.doing == "shrinks");
  }

  void complain(const SimRank& rank, std::string_view what, std::string_view problem) override {
    outcome_.problems.push_back(concat("rank ", rank.rank(), ", ", what, ": ", problem));
  }

  // A receive from any source does not miss a rank that chose to leave.
  bool timeouts_allowed() const {
    return faults_.timeouts_allowed() || (faults_.exited_early() && any_source_);
  }

  void judge_error(SimRank& rank, std::string_view what, const Failure& failure) override {
    ++outcome_.errors;
    job_.timeline().note(rank.rank(), failure.text);
    const bool allowed =
        failure.kind == Failure::Kind::timeout
            ? timeouts_allowed()
            : faults_.errors_allowed() &&
                  (failure.kind == Failure::Kind::peer || failure.kind == Failure::Kind::cancelled);
    if (!allowed) complain(rank, what, "no fault explains the error: " + failure.text);
  }

  // After one crash, every error of a group names the dead rank and no other.
  void judge_blame(const SimRank& rank, GroupCore& group, const Failure& failure) {
    const Fault* const fault = faults_.sole_fault();
    if (fault == nullptr || fault->victim == rank.rank() ||
        (fault->kind != Fault::Kind::crash && fault->kind != Fault::Kind::crash_in_send)) {
      return;
    }
    const std::vector<Rank> failed = group.channel().ranks_of(group.channel().failed_members());
    if (failure.ranks != std::vector{fault->victim}) {
      complain(rank, "after one crash", "another rank is blamed: " + failure.text);
    } else if (!failed.empty() && failed != failure.ranks) {
      complain(rank, "after one crash", "failed_ranks() gives " + describe_ranks(failed));
    }
  }

  // Time as a rank feels it.
  static Time own_time(const SimRank& rank) { return rank.now() - rank.process().stalled_in_all(); }

  void judge_duration(const SimRank& rank, std::string_view what, Time start, Seconds limit) {
    const Seconds taken = own_time(rank) - start;
    if (taken > limit + kSlack) complain(rank, what, "it ended only after " + describe(taken));
  }

  // Null if it has failed.
  Routine<std::shared_ptr<GroupCore>> await_group(SimRank& rank, std::shared_ptr<Forming> forming,
                                                  const char* what, Seconds limit) {
    const Time start = own_time(rank);
    co_await formed(*forming);
    judge_duration(rank, what, start, limit);
    if (forming->failure) judge_error(rank, what, *forming->failure);
    co_return forming->group;
  }

  // Returns whether the group is still usable.
  bool judge(SimRank& rank, GroupCore& group, Exercise& exercise, Time start) {
    const CallPlan& plan = exercise.plan();
    const std::optional<Failure>& failure = exercise.completion().failure;
    const auto what = [&] { return plan.describe() + " on " + group.channel().title(); };
    ++outcome_.calls;
    if (own_time(rank) - start > group.timeout()) {
      judge_duration(rank, what(), start, group.timeout());
    }
    if (const auto problem = exercise.settle()) complain(rank, what(), *problem);
    job_.timeline().note(rank.rank(), "ends a call (operation, output)",
                         {static_cast<uint64_t>(plan.operation), exercise.settled_hash()});
    if (!failure) {
      const GroupId id = group.channel().id();
      if (plan.operation != Operation::send) productive_.insert(id);
      if (plan.operation != Operation::all_reduce) return true;
      const uint64_t bits = exercise.settled_hash();
      if (sums_.try_emplace({id, plan.salt}, bits).first->second != bits) {
        complain(rank, what(), "another rank has other bits");
      }
      return true;
    }
    if (failure->kind == Failure::Kind::mismatch && plan.mistake != CallPlan::Mistake::none) {
      ++outcome_.mismatches;
      return true;
    }
    judge_error(rank, what(), *failure);
    judge_blame(rank, group, *failure);
    return false;
  }

  Routine<bool> make_calls(SimRank& rank, GroupCore& group, Random random) {
    const Rank self = group.channel().self();
    std::vector<CallPlan> calls = draw_calls(random, group.channel().size());
    reorder(calls, random_);
    std::list<Exercise> pending;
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
      std::list<Exercise>& settled = players_[rank.rank()].settled;
      settled.splice(settled.end(), pending, first_ended());
      usable &= judge(rank, group, settled.back(), start);
    }
    co_return usable;
  }

  // This rank's part of a random division of the group in two, or null if it has not formed.
  Routine<std::shared_ptr<GroupCore>> divide(SimRank& rank, GroupCore& group, Random& random) {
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
    for (const auto& part : std::exchange(players_[rank.rank()].subgroups, {})) rank.close(*part);
  }

  // All members draw the same from `random`. Two divisions overlap like a mesh's rows and columns.
  Routine<bool> run_batch(SimRank& rank, GroupCore& group, Random random) {
    close_subgroups(rank);
    if (!random.one_in(4)) co_return co_await make_calls(rank, group, random);
    std::vector<std::shared_ptr<GroupCore>>& parts = players_[rank.rank()].subgroups;
    for (int divisions = 1 + random.below(2); divisions > 0; --divisions) {
      auto part = co_await divide(rank, group, random);
      if (!part) co_return false;
      parts.push_back(std::move(part));
    }
    for (const auto& part : parts) {
      const Random calls(random.next() + part->channel().members()[0]);
      if (co_await make_calls(rank, *part, calls)) continue;
      if (random_.one_in(2)) close_subgroups(rank);  // Else its shrink has to wake the others.
      co_return false;
    }
    co_return true;
  }

  // Each side of a partition may name the other, and a rank may be wrong about who has failed.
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

  SimRank::Program run_beside(SimRank& rank, SimRank::Program program) {
    co_await program;
    --players_[rank.rank()].other_programs;
    co_return true;
  }

  void start_other_programs(SimRank& rank) {
    players_[rank.rank()].other_programs = (syncs_ ? 1 : 0) + (controller_ ? 1 : 0);
    if (syncs_) rank.spawn(run_beside(rank, syncs_->run(rank)));
    if (controller_) rank.spawn(run_beside(rank, controller_->run(rank)));
  }

  SimRank::Program play(SimRank& rank) {
    std::shared_ptr<GroupCore>& group = players_[rank.rank()].group;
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
      players_[rank.rank()].completed = usable;
      if (usable || shrinks == kShrinks) break;
      begin(rank, "shrinks");
      players_[rank.rank()].has_shrunk = true;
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
    if (const int& others = players_[rank.rank()].other_programs; others != 0) {
      players_[rank.rank()].doing = "syncs or serves";
      close_subgroups(rank);
      if (group) rank.close(*group);
      co_await Until([&] { return others == 0; });
    }
    job_.timeline().note(rank.rank(), "exits");
    players_[rank.rank()].doing.clear();
    rank.exit();
    co_return true;
  }

  void report_hangs() {
    for (const SimRank& rank : job_.ranks()) {
      if (!rank.finished()) complain(rank, players_[rank.rank()].doing, "it hangs");
    }
  }

  bool descends(GroupId group, GroupId ancestor) const {
    while (group != ancestor && parents_.contains(group)) group = parents_.at(group);
    return group == ancestor;
  }

  // One crash is what shrink() is for. So is one site that is cut off from a majority.
  bool must_recover(Rank rank) const {
    const Fault* const fault = faults_.sole_fault();
    if (fault == nullptr || fault->victim == rank) return false;
    if (fault->kind != Fault::Kind::cut && fault->kind != Fault::Kind::vanish) {
      return !timeouts_allowed();
    }
    const std::vector<Rank> site = faults_.site_of(fault->victim);
    const auto is_healthy = [&](Rank each) { return !std::ranges::binary_search(site, each); };
    // Ranks that have finished their program without an error have left, and do not vote.
    size_t voters = 0;
    for (Rank each = 0; each < job_.size(); ++each) {
      if (is_healthy(each) && players_[each].has_shrunk) ++voters;
    }
    return !fault->other_end && voters > site.size() && is_healthy(rank);
  }

  void check_the_end() {
    for (SimRank& rank : job_.ranks()) {
      const Player& player = players_[rank.rank()];
      for (const Exercise& exercise : player.settled) {
        if (exercise.output_hash() == exercise.settled_hash()) continue;
        complain(rank, exercise.plan().describe(), "its output changed after it had ended");
      }
      if (!faults_.errors_allowed() && (!player.completed || !rank.warnings().empty())) {
        complain(rank, "without a fault", player.completed ? rank.warnings()[0] : "it stopped");
      }
      if (must_recover(rank.rank()) && !player.completed) {
        complain(rank, "after one fault", "it did not recover");
      }
    }
    for (const auto& [a, unused] : parents_) {
      for (const auto& [b, also_unused] : parents_) {
        if (a < b && productive_.contains(a) && productive_.contains(b) && !descends(a, b) &&
            !descends(b, a)) {
          outcome_.problems.emplace_back("two parts of the job both went on");
        }
      }
    }
    for (const std::string& text : job_.network().complaints()) outcome_.problems.push_back(text);
  }

  const uint64_t seed_;
  Random random_;
  Job job_;
  std::vector<Player> players_;
  Faults faults_;
  const bool excludes_;  // Whether ranks name others in their shrinks.
  std::optional<SyncProgram> syncs_;
  std::optional<ControllerProgram> controller_;
  bool any_source_ = false;
  std::map<std::pair<GroupId, uint64_t>, uint64_t> sums_;  // By group and salt.
  std::map<GroupId, GroupId> parents_;                     // Of the groups that shrink() made.
  std::set<GroupId> productive_;                           // Where a collective has succeeded.
  Outcome outcome_;
};

}  // namespace

Outcome run_scenario(uint64_t seed, const ScenarioOptions& options) {
  return Scenario(seed, options).run();
}

}  // namespace plait::sim
