#include "simulator/sync_program.h"

#include <algorithm>

namespace plait::sim {

SyncProgram::SyncProgram(Referee& referee, uint64_t seed, int size, Seconds timeout)
    : referee_(referee),
      seed_(seed),
      random_(seed),
      timeout_(std::chrono::duration_cast<Duration>(timeout)),
      rounds_(1 + random_.below(4), std::vector<Attendance>(size)) {}

bool SyncProgram::fails(int round, Rank rank) const {
  return hash_mix(seed_ + round, rank) % 6 == 0;
}

Routine<bool> SyncProgram::attend(SimRank& rank, int round, Duration patience) {
  ClusterSync& sync = rank.node().cluster_sync();
  Loop& loop = rank.loop();
  SyncReport own;
  if (fails(round, rank.rank())) own = {{rank.rank()}, concat("of ", rank.rank()), "it failed"};
  Attendance& attendance = rounds_[round][rank.rank()];
  attendance = std::max(attendance, Attendance::arrived);
  loop.locked([&] { sync.begin(std::move(own)); });

  const Time deadline = rank.now() + patience;
  while (true) {
    const Time next = rank.alarm(std::min<Duration>(kTick, deadline - rank.now()));
    co_await Until([&] { return sync.ended() || rank.now() >= next; });
    if (sync.ended()) co_return true;
    if (rank.now() >= deadline) break;
    loop.locked([&] { sync.ask(false); });
  }
  attendance = Attendance::withdrew;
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
  const auto complain = [&](Rank other, std::string_view problem) {
    referee_.complain(rank, concat("cluster_sync ", round), concat("rank ", other, problem));
  };
  for (Rank other = 0; other < std::ssize(rounds_[round]); ++other) {
    const Attendance attendance = rounds_[round][other];
    const bool listed = std::ranges::binary_search(report.failed, other);
    if (attendance == Attendance::absent) complain(other, " has not arrived");
    if (listed && !fails(round, other)) complain(other, " has not failed");
    if (!listed && fails(round, other) && attendance != Attendance::withdrew) {
      complain(other, "'s failure is missing");
    }
  }
  if (!report.failed.empty() && report.instruction != concat("of ", report.failed[0])) {
    complain(report.failed[0], " has another's instruction");
  }
}

SimRank::Program SyncProgram::run(SimRank& rank) {
  using namespace std::chrono_literals;
  const ClusterSync& sync = rank.node().cluster_sync();
  for (int round = 0; round < std::ssize(rounds_); ++round) {
    bool ended = false;
    for (bool last_try = false; !ended && !last_try;) {
      co_await rank.sleep(random_.up_to(random_.one_in(2) ? 10us : 500us));
      last_try = !random_.one_in(4);
      ended = co_await attend(rank, round, last_try ? timeout_ : random_.up_to(300us));
    }
    if (!ended || sync.outcome().failure) {
      const Failure late{Failure::Kind::timeout, "cluster_sync has timed out", sync.late()};
      referee_.judge_error(rank, "cluster_sync", ended ? *sync.outcome().failure : late);
      co_return false;
    }
    check(rank, round, sync.outcome().report);
    ++passed_;
  }
  co_return true;
}

}  // namespace plait::sim
