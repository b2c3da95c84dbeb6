// One seed's run of a parameter-server job: its faults, its replacements, and whether it has ended
// as it should.

#include "simulator/tables_scenario.h"

#include <algorithm>
#include <array>
#include <bit>
#include <list>

#include "base/text.h"
#include "simulator/tables_checks.h"

namespace plait::sim::tables {
namespace {

using namespace std::chrono_literals;

struct Fault {
  enum class Kind : uint8_t { crash, crash_in_send, pause, freeze, cut, give_up };
  // A spare server is one whose partitions all have another complete replica.
  enum class Victim : uint8_t { spare_server, server, worker, cause };

  Kind kind;
  Victim victim;
  Moment moment;
  int countdown;  // How many such moments pass first.
};

// What a later delta or update depends on, beside the rows. The order of keys does not count.
uint64_t hash_bookkeeping(const ps::TableSet& store) {
  uint64_t hash = store.checkpoint_id;
  for (const auto& [table, shard] : store.shards) {
    hash = hash_mix(hash, std::bit_cast<uint64_t>(shard->lr()));
    for (const Key key : shard->deleted) hash += hash_mix(0, key);
    for (const ps::RowMap* const map : {&shard->rows, &shard->candidates}) {
      for (size_t i = 0; i < map->size(); ++i) {
        const ps::Row& row = map->at(i);
        hash += hash_mix(1 + 2 * row.saved + row.clean, row.key);
      }
    }
  }
  return hash;
}

class Scenario final : public Environment {
 public:
  Scenario(uint64_t seed, bool has_faults);
  Outcome run();

 private:
  void on_moment(Moment moment, Member& member) override;
  void on_turn(Member& member) override;
  void on_failure(Member& member, const Failure& failure) override;
  bool awaits_replacement() override;

  void draw_faults();
  void inject(const Fault& fault, Member& cause);
  void cut(Member& victim);
  bool is_sound(Member& member) const;
  bool has_all_copies(const Member* without = nullptr);
  bool has_enough_workers();

  bool is_growing() const;
  void grow();
  void start_newcomers();

  bool is_split();
  void check_all();
  void check_end(Checks& checks);
  void check_replicas(Checks& checks, size_t partition);

  std::list<Member> members_;
  Generation latest_;
  Rank next_spare_ = 0;
  bool is_growth_planned_ = false;
  std::vector<Member*> newcomers_;  // That wait for the members to move.

  std::vector<Fault> faults_;
  std::string history_;
  bool was_cut_ = false;
  // Whether the cuts leave two sides, neither of which can see a process of the other end.
  bool hides_exits_ = true;
  std::optional<uint64_t> first_cut_host_;
  bool has_failed_ = false;
  int disk_calls_until_image_ = random.below(150);
  // What a power loss in the middle of the run would have left, and the last save before it.
  std::optional<std::pair<Disk, std::optional<size_t>>> image_;
};

Scenario::Scenario(uint64_t seed, bool has_faults) : Environment(seed) {
  job.form_world();
  const std::vector<uint64_t> hosts(script.job.hosts.begin(),
                                    script.job.hosts.begin() + std::ptrdiff_t(script.nodes));
  const std::vector<Rank> worker_ranks(script.worker_nodes.begin(), script.worker_nodes.end());
  latest_ = {0,
             std::make_shared<const ps::ShardMap>(script.policy, script.server_nodes,
                                                  script.worker_nodes, worker_ranks, hosts),
             std::vector(job.size(), ps::kNoNode)};
  for (; next_spare_ < std::ssize(hosts); ++next_spare_) {
    latest_.nodes[next_spare_] = members_.emplace_back(*this, job[next_spare_], next_spare_).id();
  }
  for (Member& member : members_) member.tell(latest_);
  if (has_faults) draw_faults();
}

void Scenario::draw_faults() {
  using enum Fault::Kind;
  using enum Fault::Victim;
  if (random.one_in(4)) disk.failure_odds = random.pick({20, 50, 200});
  if (random.one_in(8)) disk.capacity_bytes = random.below(6000);
  const bool spares_workers = script.policy.min_workers < script.workers.size();
  const int calls = 3 * static_cast<int>(script.rounds.size() * script.workers.size());
  for (int count = random.pick({0, 1, 2, 3, 4, 6, 8}); count > 0; --count) {
    Fault fault{random.pick({crash, crash, crash, crash_in_send, crash_in_send, pause, freeze}),
                spare_server, Moment::call, random.below(calls / random.pick({1, 2}))};
    if (random.one_in(12)) fault.kind = Fault::Kind::cut;
    if (random.one_in(16) && script.policy.replicas > 1) fault.kind = give_up;
    if (random.one_in(8)) fault.victim = random.pick({server, server, worker, cause});
    if (spares_workers && random.one_in(3)) fault.victim = random.pick({worker, worker, cause});
    if (random.one_in(2)) {
      fault.moment = faults_.empty()
                         ? random.pick({Moment::checkpoint, Moment::disk_call})
                         : random.pick({Moment::checkpoint, Moment::growth, Moment::fill,
                                        Moment::fill, Moment::fault, Moment::disk_call});
      fault.countdown = random.below(fault.moment == Moment::disk_call ? 80 : 2);
    }
    faults_.push_back(fault);
  }
}

// A process that crashes at a call of the disk does so at once, in the middle of its step.
void Scenario::on_moment(Moment moment, Member& member) {
  if (moment == Moment::disk_call && disk_calls_until_image_-- == 0) {
    image_.emplace(disk.after_power_loss(), acknowledged_save);
  }
  for (Fault& fault : faults_) {
    if (fault.moment != moment || fault.countdown-- != 0) continue;
    if (moment == Moment::disk_call && fault.kind == Fault::Kind::crash) {
      inject(fault, member);
      continue;
    }
    const Duration delay = random.up_to(random.pick({1, 10, 60}) * script.job.network.wake_delay);
    job.timeline().after(delay, [this, &fault, &member] { inject(fault, member); });
  }
}

// Whether the job can count on it.
bool Scenario::is_sound(Member& member) const {
  return !member.has_fatal_fault && !member.was_frozen && latest_.map->has(member.id());
}

bool Scenario::has_all_copies(const Member* without) {
  for (size_t partition = 0; partition < script.server_nodes.size(); ++partition) {
    const auto holds = [&](Member& member) {
      const bool is_original = !latest_.map->is_replacement(member.id()) &&
                               std::ranges::count(latest_.map->chain(partition), member.id()) != 0;
      return &member != without && is_sound(member) &&
             (is_original || member.replica(partition) != nullptr);
    };
    if (std::ranges::none_of(members_, holds)) return false;
  }
  return true;
}

// A frozen worker is left out only together with its own server.
bool Scenario::has_enough_workers() {
  const auto counts_on = [&](Member& member) {
    const std::optional<size_t> worker = latest_.map->worker_index(member.id());
    if (!worker) return false;
    const bool may_be_left_out = member.was_frozen && member.server() != nullptr &&
                                 script.policy.min_workers < script.workers.size();
    return script.workers[*worker].has_closed || (!member.has_fatal_fault && !may_be_left_out);
  };
  return std::ranges::count_if(members_, counts_on) >= script.policy.min_workers;
}

void Scenario::inject(const Fault& fault, Member& cause) {
  using enum Fault::Kind;
  std::vector<Member*> candidates;
  for (Member& member : members_) {
    const bool serves = latest_.map->server_index(member.id()).has_value();
    const bool works = latest_.map->worker_index(member.id()).has_value();
    const bool is_needed = works && script.policy.min_workers == script.workers.size();
    const bool is_mild = fault.kind == pause || fault.kind == freeze;
    const std::array fits = {serves && (is_mild || !is_needed) && has_all_copies(&member), serves,
                             works, &member == &cause};
    if (member.is_alive() && fits[static_cast<size_t>(fault.victim)]) candidates.push_back(&member);
  }
  if (candidates.empty()) return;
  const bool takes_cause = std::ranges::count(candidates, &cause) != 0 && random.one_in(2);
  Member& victim = takes_cause ? cause : *candidates[random.below(candidates.size())];
  SimTransport& transport = victim.rank().transport();
  constexpr std::array kNames = {"crashes", "crashes in a send",   "pauses", "freezes",
                                 "cuts",    "servers that give up"};
  const char* const name = kNames[static_cast<size_t>(fault.kind)];
  history_ += str_format("; {}: rank {}", name, victim.rank().rank());
  ++counts[name];
  victim.has_fatal_fault |= fault.kind == crash || fault.kind == crash_in_send;
  victim.was_frozen |= fault.kind == freeze;
  if (fault.kind == give_up) victim.has_fatal_fault = victim.was_frozen = true;
  if (fault.kind == give_up) victim.give_up();
  if (fault.kind == crash) transport.crash();
  if (fault.kind == crash_in_send) transport.crash_after_sends(random.below(random.pick({3, 20})));
  if (fault.kind == pause)
    transport.process().stall(random.up_to(random.pick<Duration>({1ms, 20ms})));
  if (fault.kind == freeze) transport.process().stall(1s + random.up_to(2s));
  if (fault.kind == Fault::Kind::cut) this->cut(victim);
  on_moment(Moment::fault, victim);
}

// Cuts the victim's host from one other, or from all.
void Scenario::cut(Member& victim) {
  const uint64_t host = victim.rank().process().host();
  const uint64_t other = script.job.hosts[random.below(job.size())];
  const Cut how = random.pick({Cut::silent, Cut::silent, Cut::one_way, Cut::resets});
  for (SimRank& a : job.ranks()) {
    for (SimRank& b : job.ranks()) {
      if (a.process().host() != host || b.process().host() == host) continue;
      if (other != host && b.process().host() != other) continue;
      job.network().cut(a.transport(), b.transport(), how);
      was_cut_ = true;
      hides_exits_ &= how == Cut::silent && other == host && first_cut_host_.value_or(host) == host;
      first_cut_host_ = first_cut_host_.value_or(host);
    }
  }
  const bool needs_all = script.is_sync() && script.policy.min_workers == script.workers.size();
  if (!was_cut_ || script.split_in || needs_all) return;
  script.split_in = std::ranges::min(script.workers, {}, &WorkerPlan::round).round;
}

// A member or a newcomer has yet to enter the latest generation.
bool Scenario::is_growing() const {
  return std::ranges::any_of(members_, [&](const Member& member) {
    return member.is_alive() && latest_.map->has(member.id()) && !member.is_in(latest_);
  });
}

// The members' agreement needs a majority, which this model does not compute. So the job does not
// grow after a cut.
void Scenario::on_turn(Member& member) {
  if (!newcomers_.empty()) start_newcomers();
  if (is_growth_planned_ || next_spare_ == job.size() || was_cut_ || has_failed_) return;
  const auto is_lost = [&](ps::NodeId server) { return member.node()->is_lost(server); };
  if (!member.is_in(latest_) || std::ranges::none_of(latest_.map->servers, is_lost) ||
      is_growing()) {
    return;
  }
  is_growth_planned_ = true;
  job.timeline().after(random.up_to(random.pick<Duration>({50us, 50us, 1ms})), [this] { grow(); });
}

// As Replacements::run_round(): the members are those that no member has lost.
void Scenario::grow() {
  is_growth_planned_ = false;
  if (was_cut_ || has_failed_) return;
  const auto is_member = [&](Member& each) {
    return each.is_alive() && latest_.map->has(each.id());
  };
  std::vector<Member*> staying;
  std::vector<ps::NodeId> nodes;
  std::vector<uint64_t> hosts;
  for (Member& member : members_) {
    const auto has_lost = [&](Member& other) {
      return is_member(other) && other.node()->is_lost(member.id());
    };
    if (!is_member(member) || std::ranges::any_of(members_, has_lost)) continue;
    staying.push_back(&member);
    nodes.push_back(member.id());
    hosts.push_back(member.rank().process().host());
  }
  if (staying.empty()) return;
  const Rank end = std::min(job.size(), next_spare_ + 1 + random.below(2));
  for (Rank spare = next_spare_; spare < end; ++spare) hosts.push_back(script.job.hosts[spare]);
  latest_ = {latest_.number + 1,
             std::make_shared<const ps::ShardMap>(latest_.map->grown(nodes, hosts)),
             std::vector(job.size(), ps::kNoNode)};
  for (const Member* const member : staying) latest_.nodes[member->rank().rank()] = member->id();
  for (const ps::NodeId node : std::span(nodes).subspan(staying.size())) {
    if (node == ps::kNoNode) break;
    history_ += str_format("; rank {} joins as node {}", next_spare_, Rank{node});
    latest_.nodes[next_spare_] = node;
    newcomers_.push_back(&members_.emplace_back(*this, job[next_spare_++], node));
    ++counts["replacements"];
  }
  for (Member* const member : staying) {
    const Duration delay = random.up_to(random.pick<Duration>({10us, 100us, 1ms}));
    job.timeline().after(delay, [this, member] { member->tell(latest_); });
  }
  on_moment(Moment::growth, *staying[random.below(staying.size())]);
}

// As await_job_info(): once every member has moved or ended.
void Scenario::start_newcomers() {
  bool has_job_info = false;
  for (Member& member : members_) {
    if (!latest_.map->has(member.id()) || std::ranges::count(newcomers_, &member) != 0) continue;
    if (member.is_alive() && !member.is_in(latest_)) return;
    has_job_info |= member.is_in(latest_);
  }
  for (Member* const newcomer : std::exchange(newcomers_, {})) {
    const Duration delay = random.up_to(random.pick<Duration>({10us, 10us, 100us, 1ms, 20ms}));
    job.timeline().after(delay, [this, newcomer, has_job_info] {
      if (has_job_info) return newcomer->tell(latest_);
      newcomer->dismiss();
    });
  }
}

bool Scenario::awaits_replacement() {
  if (was_cut_ || has_failed_) return false;
  const auto is_unfilled = [&](Member& member) {
    if (!member.is_alive() || !latest_.map->has(member.id())) return false;
    for (size_t partition = 0; partition < script.server_nodes.size(); ++partition) {
      const bool holds = std::ranges::count(latest_.map->chain(partition), member.id()) != 0;
      if (holds && member.replica(partition) == nullptr) return true;
    }
    return false;
  };
  return has_all_copies() && (is_growth_planned_ || std::ranges::any_of(members_, is_unfilled));
}

// Each error must name a cause that is true.
void Scenario::on_failure(Member& member, const Failure& failure) {
  const auto says = [&](const char* part) { return failure.text.find(part) != std::string::npos; };
  const auto any = [&](auto condition) { return std::ranges::any_of(members_, condition); };
  history_ += str_format("; rank {} fails: {}", member.rank().rank(), failure.text);
  // A newcomer is silent for as long as it waits for a frozen member. A frozen rank may wake after
  // the job's end, and then sees only that the workers have left. It may also read a push whose
  // memory has been freed since.
  const bool has_frozen = any([](Member& each) { return each.was_frozen; });
  const bool was_silent =
      member.was_frozen || (has_frozen && latest_.map->is_replacement(member.id()));
  const bool is_given_up = any([&](Member& each) { return each.has_given_up(member.id()); });
  if (says("goes on without this rank") ? was_silent || was_cut_ : was_silent && is_given_up) {
    ++counts["ranks told that they are left out"];
    return;
  }
  bool is_true = was_cut_ || has_failed_;
  if (says("reaches only")) {
    ++counts["minorities"];
    is_true |= has_frozen;
  } else if (says("parameter server: worker ")) {
    ++counts["errors for too few workers"];
    is_true |= !has_enough_workers();
  } else if (says(script.policy.replicas > 1 ? "every copy" : ": server ")) {
    ++counts["errors for lost rows"];
    is_true |= !has_all_copies();
  } else {
    // In a job that has failed, a server may read a worker's freed memory before it hears why.
    if (has_failed_ && says("malformed message")) return;
    is_true = false;
  }
  has_failed_ = true;
  if (is_true && failure.kind == Failure::Kind::peer) return;
  problems.push_back(
      str_format("rank {} fails without cause: {}", member.rank().rank(), failure.text));
}

void Scenario::check_replicas(Checks& checks, size_t partition) {
  std::optional<std::pair<Contents, uint64_t>> first;
  for (Member& member : members_) {
    ps::StateMachine* const state = member.replica(partition);
    if (member.state() != Member::State::done || state == nullptr) continue;
    // A server that was cut off, and then saw the others end, ends too with the rows that it had.
    const auto has_given_it_up = [&](Member& other) { return other.has_given_up(member.id()); };
    if (!hides_exits_ && std::ranges::any_of(members_, has_given_it_up)) continue;
    const std::string who = str_format("partition {} on rank {}", partition, member.rank().rank());
    state->apply_all_deferred();
    const Contents contents = Contents::of(script, state->store());
    checks.check_final(contents, partition, who);
    if (latest_.map->is_replacement(member.id())) ++counts["filled replicas checked"];
    const uint64_t bookkeeping = hash_bookkeeping(state->store());
    if (!first) first.emplace(contents, bookkeeping);
    const std::string difference = contents.difference(first->first);
    if (!difference.empty() || bookkeeping != first->second) {
      problems.push_back(str_format("{} differs from the first replica: {}", who, difference));
    }
    for (size_t worker = 0; worker < script.workers.size(); ++worker) {
      if (!state->is_left_out(worker)) continue;
      ++counts["replicas that left out a worker"];
      if (!script.workers[worker].has_closed || script.split_in) continue;
      problems.push_back(
          str_format("{} has finished without worker {}, which has too", who, worker));
    }
  }
}

// Whether two servers have finished, and each has left out a worker that closed on the other.
bool Scenario::is_split() {
  std::vector<std::pair<uint32_t, uint32_t>> views;  // A bit for each worker: left out, and closed.
  for (Member& member : members_) {
    if (member.state() != Member::State::done) continue;
    auto& [left_out, closed] = views.emplace_back();
    for (size_t partition = 0; partition < script.server_nodes.size(); ++partition) {
      const ps::StateMachine* const state = member.replica(partition);
      for (size_t worker = 0; worker < script.workers.size() && state != nullptr; ++worker) {
        if (state->is_open(worker) || !script.workers[worker].has_closed) continue;
        (state->is_left_out(worker) ? left_out : closed) |= 1U << worker;
      }
    }
  }
  for (const auto& a : views) {
    for (const auto& b : views) {
      if ((a.first & b.second) != 0 && (b.first & a.second) != 0) return true;
    }
  }
  return false;
}

// A worker that is lost after the last barrier sends nothing that changes a row.
void Scenario::check_end(Checks& checks) {
  const size_t rounds = script.rounds.size();
  const auto has_finished = [&](const WorkerPlan& each) {
    return each.has_closed && each.round == rounds;
  };
  if (std::ranges::none_of(script.workers, has_finished)) return;
  ++counts[checks.is_exact() ? "jobs compared with the reference" : "jobs checked by the ledger"];
  if (was_cut_) ++counts["jobs that outlived a cut"];
  for (size_t partition = 0; partition < script.server_nodes.size(); ++partition) {
    check_replicas(checks, partition);
  }
}

// If one side of a cut sees the other side's processes exit, it takes them for dead, and may go on
// with rows of its own.
void Scenario::check_all() {
  bool loads_later_save = false;
  for (size_t round = 0; round < script.rounds.size(); ++round) {
    for (const std::optional<Result>& result : script.rounds[round].results) {
      loads_later_save |=
          script.rounds[round].end == Round::End::load && result && result->value > round;
    }
  }
  if (is_split() || loads_later_save) {
    if (hides_exits_) problems.emplace_back("both sides of a cut have gone on");
    ++counts["sides that went on after the other had ended"];
    return;
  }
  Checks checks(script, problems);
  check_end(checks);
  Disk last = disk.after_power_loss();
  if (checks.check_folder(last, acknowledged_save)) ++counts["loads after a power loss"];
  if (image_) checks.check_folder(image_->first, image_->second);
}

Outcome Scenario::run() {
  const auto has_ended = [&] {
    if (!newcomers_.empty()) start_newcomers();
    return std::ranges::none_of(members_, &Member::is_alive);
  };
  try {
    if (!job.timeline().run_until(has_ended, 40s)) {
      std::string text = "the job hangs on ranks";
      for (const Member& member : members_) {
        if (member.is_alive()) text += str_format(" {}", member.rank().rank());
      }
      problems.push_back(text);
    }
    for (const std::string& text : job.network().violations()) problems.push_back(text);
    check_all();
  } catch (const std::exception& error) {
    problems.emplace_back(error.what());
  }
  counts["failed disk calls"] += disk.failed_calls;
  counts["writes to a full disk"] += disk.refused_writes;
  for (SimRank& rank : job.ranks()) rank.transport().close();
  return {script.describe() + history_, problems, counts, job.timeline().digest()};
}

}  // namespace

Outcome run_seed(uint64_t seed, bool has_faults) { return Scenario(seed, has_faults).run(); }

}  // namespace plait::sim::tables
