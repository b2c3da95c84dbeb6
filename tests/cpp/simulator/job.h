#pragma once

#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/coroutine.h"
#include "runtime/protocol_stack.h"
#include "simulator/network.h"

namespace plait::sim {

// Thresholds so small that arrays of a few kilobytes reach every algorithm.
Tuning tiny_tuning();

// Each rank's host, for consecutive ranks on hosts of these sizes.
std::vector<uint64_t> hosts_of_sizes(const std::vector<int>& sizes);

struct JobOptions {
  uint64_t seed = 0;
  std::vector<uint64_t> hosts = {0, 0};  // Each rank's host.
  NetworkOptions network = {};
  Tuning tuning = tiny_tuning();
  Seconds timeout{2};
  Seconds warn_after{1};
  // Whether ranks apply through the first rank of their host, or all to rank 0.
  bool gateways = true;
};

class Job;

// A real ProtocolStack in a simulated process, with the programs that stand for its user's threads.
//
// A program is a coroutine that runs without the loop's lock. It submits calls to a GroupCore and
// awaits them; it must not block, so try_call() and Completion::callbacks are not for it.
class SimRank {
 public:
  // What it returns is ignored.
  using Program = Coroutine<bool>;

  // Applies to the leader at once.
  SimRank(Job& job, Process self, const std::string& leader_address, Seconds timeout, int trace_id);
  SimRank(const SimRank&) = delete;
  SimRank& operator=(const SimRank&) = delete;
  ~SimRank();

  Rank rank() const { return self_.rank; }
  SimTransport& transport() const { return transport_; }
  SimProcess& process() const { return transport_.process(); }
  Loop& loop() const { return process().loop(); }
  Time now() const { return loop().now(); }
  ProtocolStack& stack() { return stack_; }
  const std::vector<std::string>& warnings() const { return warnings_; }

  void spawn(Program program);
  // `action` runs whenever the programs have had their turn.
  void set_after_programs(std::function<void()> action) { after_programs_ = std::move(action); }
  // Whether its programs have returned, or its process has ended.
  bool finished() const { return process().ended() || (programs_.empty() && !over()); }

  // These take the loop's lock. A program waits for a new group with `co_await formed(...)`.
  std::shared_ptr<PendingGroup> subgroup(GroupCore& parent, const std::vector<Rank>& members);
  std::shared_ptr<PendingGroup> shrink(GroupCore& group, const std::vector<Rank>& exclude = {});
  void close(GroupCore& group);
  // As the end of main(): its programs stop, and it leaves the job.
  void exit();
  bool exits() const { return exit_by_ != kNever; }

  // After Job::form_world().
  GroupCore& world() const { return *joining_->group; }
  const std::shared_ptr<PendingGroup>& joining() const { return joining_; }

  // Wakes its programs after `duration`, and returns when that is.
  Time alarm(Duration duration) {
    process().timeline().after(duration, [this] { process().wake(); });
    return now() + duration;
  }
  auto sleep(Duration duration) {
    return Until([this, end = alarm(duration)] { return now() >= end; });
  }

 private:
  bool over() const { return process().ended() || exit_by_ != kNever; }
  void run_programs();
  void end_once_flushed();

  const Process self_;
  SimTransport& transport_;
  std::vector<std::string> warnings_;
  ProtocolStack stack_;
  std::shared_ptr<PendingGroup> joining_;
  std::list<Program> programs_;
  std::function<void()> after_programs_;
  Time exit_by_ = kNever;
};

// For programs to `co_await`. Both borrow their argument.
inline auto formed(const PendingGroup& forming) {
  return Until([&forming] { return forming.done(); });
}
inline auto ended(const Completion& completion) {
  return Until([&completion] { return completion.done.load(); });
}

// Ranks on one virtual clock and one thread. The same options give the same run.
class Job {
 public:
  explicit Job(JobOptions options);
  ~Job();

  const JobOptions& options() const { return options_; }
  int size() const { return static_cast<int>(options_.hosts.size()); }
  Timeline& timeline() { return timeline_; }
  Network& network() { return network_; }

  // The record with which `rank` would apply. Each call gives a new address, as a new process has.
  Process describe(Rank rank);
  std::string address_to_apply_to(Rank rank) const;
  SimRank& start(Process process);
  // The first process that started as `rank`.
  SimRank& operator[](Rank rank) { return *by_rank_.at(rank); }
  // In the order of their start.
  std::deque<SimRank>& ranks() { return ranks_; }

  // Starts all ranks and runs until they have the world. Throws the first failure.
  void form_world();
  // Runs until all ranks have finished. False if they have not within `limit`. What a program
  // throws is passed on.
  bool run(Duration limit = std::chrono::minutes(1));

  // Cuts all connections between `ranks` and the rest.
  void isolate(const std::vector<Rank>& ranks, Cut cut = Cut::silent);

 private:
  const JobOptions options_;
  Timeline timeline_;
  Network network_;
  std::deque<SimRank> ranks_;
  std::map<Rank, SimRank*> by_rank_;
  int described_ = 0;
  std::map<Rank, int> incarnations_;
};

}  // namespace plait::sim
