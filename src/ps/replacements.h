#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/event_count.h"
#include "ps/job_channel.h"

// How a parameter-server job with replicas takes in a server for a lost one, while training goes
// on. Every node has a thread and a group for that alone. When a node sees a vacancy and a waiting
// newcomer, it asks all for a "round":
//
//   1. The group grows, or shrinks first if it still has lost members. So all agree on the members.
//   2. Each computes the next ShardMap from those, and moves its Node to a Link on the new runtime.
//   3. Each then sends the newcomers a JobInfo.
//
// A newcomer waits for the JobInfo of every member that lives. So all members have the new map
// before the newcomer holds any row.

namespace plait::ps {

// What a newcomer learns of the job.
struct JobInfo {
  static JobInfo read(Reader& reader);
  void write(Writer& writer) const;

  std::string options;  // As the job's ranks have compared them.
  ShardMap map;
  uint32_t generation = 0;
  uint64_t round = 0;
  std::vector<NodeId> nodes = {};  // By rank of the grown world.
  uint32_t members = 0;            // How many of those ranks are not newcomers.
};

// Whether this process has been admitted to `world` in order to replace a server.
bool is_replacement(const Group& world);
// For such a process: waits for the members' JobInfo. If there are more newcomers than vacancies,
// it may have to join again, which replaces `world`.
JobInfo await_job_info(Group& world);
// The Link of the grown world.
std::shared_ptr<Link> make_link(const Group& world, const JobInfo& info);

// The thread that runs the rounds. Only that thread uses the state, unless a field says otherwise.
class Replacements {
 public:
  // Borrows `channel`. `group` has the job's nodes, is for this alone, and takes newcomers.
  // `info` describes the job as it is now.
  Replacements(JobChannel& channel, Group group, JobInfo info);
  Replacements(const Replacements&) = delete;
  Replacements& operator=(const Replacements&) = delete;
  // Leaves the group, and ends the thread.
  ~Replacements();

 private:
  void run();
  bool is_round_due();
  void run_round();
  void move_to(const Group& world, std::vector<NodeId> members);
  Group group() const;

  JobChannel& channel_;
  JobInfo info_;
  mutable Mutex mutex_;  // No other lock is taken under it.
  Group group_ PLAIT_GUARDED_BY(mutex_);
  std::atomic<bool> stopping_{false};
  EventCount stopped_;
  std::thread thread_;
};

}  // namespace plait::ps
