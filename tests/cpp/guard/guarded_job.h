#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "guard/agent.h"
#include "simulator/job.h"

namespace plait::guard {

// A call of a simulated program, or its optimiser's step.
struct Action {
  int group = -1;  // -1 is a step.
  Call call = {};
  Duration delay = {};  // Before it.
  bool is_awaited = true;
};
using Program = std::vector<Action>;

// The real guard on simulated ranks, around a backend that behaves as NCCL does. A rank's calls run
// in order, each once it is first in line on all its members. Calls that differ corrupt their
// results unnoticed, and a call waits for a dead rank for ever. A thread waits for its call unless
// that is on a device. A rank exits when its program ends or raises.
class GuardedJob {
 public:
  struct Outcome {
    std::optional<Failure> failure;
    Time heard = kNever;  // When the failure reached the rank.
    int steps = 0;
    bool stepped_on_corrupt_data = false;
    std::vector<std::string> printed;
  };

  static constexpr Seconds kGracePeriod{1};

  GuardedJob(sim::JobOptions options, std::vector<std::vector<Rank>> groups, Mode mode);

  sim::Job& job() { return job_; }
  void start(Rank rank, Program program);
  const Outcome& outcome(Rank rank) const { return ranks_[rank].outcome; }
  Recorder& recorder(Rank rank) { return ranks_[rank].recorder; }
  // When the last member made the first call that differs. kNever if there is none.
  Time mismatch_made() const { return mismatch_made_; }

 private:
  // The calls that run together.
  struct BackendCall {
    size_t size = 0;
    uint64_t shape = 0;
    Rank sender = -1;  // No data reaches it.
    size_t made = 0;
    std::vector<Rank> ready = {};
    bool differs = false;
  };
  struct GuardedRank final : Agent::Delegate {
    GuardedRank(GuardedJob& owner, sim::SimRank& rank);

    void on_failure(const Failure& failure, const WatchedGroup* group) override;
    void probe_devices() override { await_device(rank.now() + std::chrono::seconds(1), launched); }
    bool is_thread_alive(int /*thread*/) const override { return true; }
    void await_device(Time deadline, uint64_t until);
    void flush();

    GuardedJob& owner;
    sim::SimRank& rank;
    Recorder recorder{/*compares_call_sites=*/false};
    std::optional<Agent> agent;
    std::map<int, std::shared_ptr<WatchedGroup>> groups;
    std::map<std::tuple<int, Rank, Rank>, int> counts;  // Of its calls, by group and pair.
    std::deque<BackendCall*> stream;                    // Null is a step.
    uint64_t launched = 0;
    bool corrupt = false;
    bool aborted = false;
    Outcome outcome;
  };

  sim::SimRank::Program run(GuardedRank& self, Program program);
  sim::SimRank::Program await_guard(GuardedRank& self, WaitState::Kind kind, RecordPtr record);
  void launch(GuardedRank& self, BackendCall* backend_call);
  BackendCall& backend_call_of(GuardedRank& self, const Action& action);
  void run_stream(Rank first);

  const std::vector<std::vector<Rank>> groups_;
  const Mode mode_;
  sim::Job job_;
  std::map<std::tuple<int, Rank, Rank, int>, BackendCall> backend_calls_;
  std::deque<GuardedRank> ranks_;
  Time mismatch_made_ = kNever;
};

}  // namespace plait::guard
