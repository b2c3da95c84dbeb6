#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/trace.h"
#include "cluster/admission.h"
#include "cluster/wait_probe.h"
#include "collective/group_core.h"
#include "runtime/cluster_sync.h"
#include "runtime/orders.h"

namespace plait {

struct NodeOptions {
  WarningPolicy warnings = {};
  Tuning tuning = {};
  int threads = 0;  // Of the pool; 0 is this rank's share of its host.
  EngineOptions engine = {};
  bool may_spin = true;
  size_t trace_events = 0;
};

// A group that is being formed. The loop's lock guards it until it is answered.
struct Forming {
  std::atomic<bool> answered{false};  // Release: done() acquires it.
  std::shared_ptr<GroupCore> group;
  std::optional<Failure> failure;
  // Ends the wait for the answer. Needs the loop's lock.
  std::function<void(const Failure&)> cancel;

  // Whether it has failed, or the group can take calls. Needs no lock.
  bool done() const {
    return answered.load(std::memory_order_acquire) && (group == nullptr || group->ready());
  }
};

// What a context has for itself, though it may share all else: its engine, and its groups'
// services.
struct ContextServices {
  ContextServices(Messenger& messenger, Resolver& resolver, Pool& pool, Trace& trace,
                  const NodeOptions& options);

  Engine engine;
  Services services;
};

// One rank's protocols, wired together on whatever loop and transport it is given. Never blocks.
// Everything needs the loop's lock, unless it says otherwise.
class Node {
 public:
  Node(Loop& loop, Transport& transport, Rank rank, NodeOptions options);

  // Applies to the leader. Once only, and before anything else.
  std::shared_ptr<Forming> join(Process self, const std::string& leader_address, Seconds timeout);
  // The group borrows `services`.
  std::shared_ptr<Forming> form(GroupRequest request, Seconds timeout, const Services& services);
  std::shared_ptr<Forming> shrink(GroupCore& group, const std::vector<Rank>& exclude,
                                  std::string name, Seconds timeout);

  const Messenger& messenger() const { return messenger_; }
  // What this rank is for, such as "server 1", for `plait status` and the trace.
  const std::string& role() const { return role_; }
  void add_role(const std::string& role);

  void close(GroupCore& group, bool with_context = false);
  const std::vector<std::shared_ptr<GroupCore>>& open_groups() const { return groups_; }
  // Closes all groups, cancels those being formed, and says goodbye.
  void leave();
  // For a loop that has failed: ends all calls and tells nobody. Allocates nothing.
  void abandon(const Failure& failure);

  // These need no lock, though what they return may.
  Trace& trace() { return trace_; }
  ClusterSync& cluster_sync() { return cluster_sync_; }
  Orders& orders() { return orders_; }
  std::atomic<bool>& in_cluster_sync() { return in_cluster_sync_; }
  // Needs no lock, but a world that has formed.
  Pool& pool() { return *pool_; }

  // These take the lock themselves, and need a world that has formed.
  std::shared_ptr<ContextServices> world_services();
  std::shared_ptr<ContextServices> add_services();
  // Their engine must have been shut down.
  void remove_services(const ContextServices& services) noexcept;
  // Ends the threads. The loop's lock must not be held. Throws only an interrupt.
  void stop_threads(bool interruptible);

 private:
  std::shared_ptr<Forming> begin_forming() const;
  // The timeout also bounds the wait for the group's boards, from now or else from the answer.
  // The world has no `services` yet.
  OnFormed answer(std::shared_ptr<Forming> forming, Seconds group_timeout, bool timed_from_now,
                  const Services* services);
  const Services& start_services();
  std::shared_ptr<ContextServices> make_services();

  const NodeOptions options_;
  Trace trace_;
  Messenger messenger_;
  Resolver resolver_;
  WaitProbe wait_probe_{messenger_};
  ClusterSync cluster_sync_{messenger_};
  Orders orders_{messenger_};
  std::atomic<bool> in_cluster_sync_{false};
  std::optional<Admission> admission_;
  // Made once the roster tells how many ranks share this host.
  std::optional<Pool> pool_;
  std::vector<std::shared_ptr<ContextServices>> contexts_;  // Oldest first.
  std::vector<std::shared_ptr<GroupCore>> groups_;
  std::string role_;
  bool left_ = false;
};

// What calls on a context that is closed fail with.
Failure context_closed();

}  // namespace plait
