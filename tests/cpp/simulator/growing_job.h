#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "simulator/job.h"

namespace plait::sim {

class GrowingJob;

// One process of a job that takes newcomers. As in a real process, each world that it has been in
// has a ProtocolStack of its own. Its program makes a step, grows the group if anybody waits,
// shrinks it after a failure, and comes back as a newcomer when it is left out.
//
// The program follows runtime/growth.cc and newcomer.cc, which block and so cannot run here. The
// protocols beneath it are the real ones. The sockets on which newcomers wait are not simulated.
class GrowingProcess {
 public:
  enum class Phase : uint8_t { stepping, gathering, forming, shrinking, confirming };

  // Without a `first` rank it is a newcomer.
  GrowingProcess(GrowingJob& job, int id, uint64_t host, SimRank* first);

  int id() const { return id_; }
  uint64_t host() const { return host_; }
  bool is_alive() const { return alive_; }
  bool is_waiting() const { return alive_ && !group_ && !offer_; }
  // How many members the group of its last step had, unless it has had a failure since.
  int stepped_with() const { return stepped_with_; }
  bool is_member() const { return alive_ && group_.has_value(); }

  // Makes `rank` a part of this process.
  void attach(SimRank& rank);

  void crash();
  void crash_after_sends(int sends);
  void stall(Duration duration);

 private:
  struct Handle {
    SimRank* rank;
    std::shared_ptr<GroupCore> core;
  };
  struct Offer {
    Rank rank;
    int size;
    int world;  // Stands for the ticket.
  };
  using Task = Coroutine<bool>;

  void poll();
  Task sleep(Duration duration);
  Task run();
  Task step();
  Task join();
  Task grow();
  Task replace();
  Coroutine<std::optional<uint64_t>> combine(Handle group, uint64_t value, Seconds timeout);
  Coroutine<std::optional<Handle>> form(Offer offer, std::function<bool()> give_up);
  void close_world(std::optional<Handle>& group);

  GrowingJob& job_;
  const int id_;
  const uint64_t host_;
  bool alive_ = true;
  Time stalled_until_{};
  int stepped_with_ = 0;
  std::vector<SimRank*> ranks_;
  std::optional<Handle> group_;
  std::optional<Handle> grown_;
  std::optional<Offer> offer_;
  Task program_ = run();
};

// The processes of one simulated job, the faults between their hosts, and the check that they never
// make two jobs.
class GrowingJob {
 public:
  using OnPhase = std::function<void(GrowingProcess&, GrowingProcess::Phase)>;

  // Starts the job on `options.hosts`.
  GrowingJob(const JobOptions& options, OnPhase on_phase);

  Job& job() { return job_; }
  std::deque<GrowingProcess>& processes() { return processes_; }
  GrowingProcess& add_newcomer(uint64_t host);
  // Connections that exist stay cut. Those of worlds that form after `duration` work again.
  void cut(uint64_t host, Cut cut, Duration duration);

  const std::vector<std::string>& problems() const { return problems_; }
  int growths() const { return static_cast<int>(grown_worlds_.size()); }
  int failed_growths() const { return worlds_ - 1 - growths(); }
  int returns() const { return returns_; }

 private:
  friend class GrowingProcess;
  using GroupKey = std::pair<int, GroupId>;  // The world, and the group in that.
  struct HostCut {
    uint64_t host;
    Cut cut;
    Time until;
  };

  bool reaches(const GrowingProcess& a, const GrowingProcess& b);
  SimRank& start_rank(GrowingProcess& process, Rank rank, int size, int world);
  GroupKey key_of(const SimRank& rank, GroupCore& group) const;
  void on_step(GroupKey group);
  bool descends(GroupKey group, GroupKey ancestor) const;

  Job job_;
  const OnPhase on_phase_;
  std::deque<GrowingProcess> processes_;
  std::vector<HostCut> cuts_;
  int worlds_ = 1;
  int returns_ = 0;
  std::map<const SimRank*, int> world_of_;
  std::map<GroupKey, GroupKey> parents_;
  std::set<GroupKey> stepped_;
  std::set<int> grown_worlds_;
  std::vector<std::string> problems_;
};

}  // namespace plait::sim
