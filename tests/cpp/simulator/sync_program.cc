#include "simulator/sync_program.h"

#include <algorithm>

namespace plait::sim {

SyncProgram::SyncProgram(Oracle& oracle, uint64_t seed, int size, Seconds timeout)
    : oracle_(oracle),
      seed_(seed),
      random_(seed),
      timeout_(std::chrono::duration_cast<Duration>(timeout)),
      rounds_(1 + random_.below(4), std::vector<Presence>(size)) {}

bool SyncProgram::fails(int round, Rank rank) const {
  return hash_mix(seed_ + round, rank) % 6 == 0;
}

Coroutine<bool> SyncProgram::try_sync(SimRank& rank, int round, Duration timeout) {
  ClusterSync& sync = rank.stack().cluster_sync();
  Loop& loop = rank.loop();
  SyncReport own;
  if (fails(round, rank.rank()))
    own = {{rank.rank()}, str_format("of {}", rank.rank()), "it failed"};
  Presence& presence = rounds_[round][rank.rank()];
  presence = std::max(presence, Presence::arrived);
  loop.locked([&] { sync.begin(std::move(own)); });

  const Time deadline = rank.now() + timeout;
  while (true) {
    const Time next = rank.alarm(std::min<Duration>(kTick, deadline - rank.now()));
    co_await Until([&] { return sync.ended() || rank.now() >= next; });
    if (sync.ended()) co_return true;
    if (rank.now() >= deadline) break;
    loop.locked([&] { sync.ask(false); });
  }
  presence = Presence::withdrew;
  if (!random_.one_in(3)) {  // As at a timeout. Ctrl-C waits for no answer.
    loop.locked([&] { sync.ask(true); });
    const Time answer_by = rank.alarm(ClusterSync::kAnswerTime);
    co_await Until([&] { return sync.ended() || sync.answered() || rank.now() >= answer_by; });
    if (sync.ended()) co_return true;
  }
  loop.locked([&] { sync.abandon(); });
  co_return false;
}

void SyncProgram::check(const SimRank& rank, int round, const SyncReport& report) const {
  const auto report_violation = [&](Rank other, std::string_view problem) {
    oracle_.report_violation(rank, str_format("cluster_sync {}", round),
                             str_format("rank {}{}", other, problem));
  };
  for (Rank other = 0; other < std::ssize(rounds_[round]); ++other) {
    const Presence presence = rounds_[round][other];
    const bool listed = std::ranges::binary_search(report.failed, other);
    if (presence == Presence::absent) report_violation(other, " has not arrived");
    if (listed && !fails(round, other)) report_violation(other, " has not failed");
    if (!listed && fails(round, other) && presence != Presence::withdrew) {
      report_violation(other, "'s failure is missing");
    }
  }
  if (!report.failed.empty() && report.instruction != str_format("of {}", report.failed[0])) {
    report_violation(report.failed[0], " has another's instruction");
  }
}

SimRank::Program SyncProgram::run(SimRank& rank) {
  using namespace std::chrono_literals;
  const ClusterSync& sync = rank.stack().cluster_sync();
  for (int round = 0; round < std::ssize(rounds_); ++round) {
    bool ended = false;
    for (bool last_try = false; !ended && !last_try;) {
      co_await rank.sleep(random_.up_to(random_.one_in(2) ? 10us : 500us));
      last_try = !random_.one_in(4);
      ended = co_await try_sync(rank, round, last_try ? timeout_ : random_.up_to(300us));
    }
    if (!ended || sync.outcome().failure) {
      const Failure late{Failure::Kind::timeout, "cluster_sync has timed out", sync.late()};
      oracle_.check_error(rank, "cluster_sync", ended ? *sync.outcome().failure : late);
      co_return false;
    }
    check(rank, round, sync.outcome().report);
    ++passed_;
  }
  co_return true;
}

}  // namespace plait::sim
