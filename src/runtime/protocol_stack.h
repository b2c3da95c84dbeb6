#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/trace.h"
#include "cluster/admission/admission.h"
#include "cluster/keyed_mailbox.h"
#include "cluster/liveness/wait_probe.h"
#include "controller/rpc/controller_rpc.h"
#include "group/group_core.h"
#include "runtime/cluster_sync.h"

namespace plait {

struct StackOptions {
  WarningPolicy warnings = {};
  Tuning tuning = {};
  int threads = 0;  // Of the pool; 0 is this rank's share of its host.
  EngineOptions engine = {};
  bool may_spin = true;            // Whether waiting threads may spin. The simulator says no.
  size_t trace_events = 0;         // 0 turns the trace off.
  Engine* world_engine = nullptr;  // Borrowed for the world's context. If null, that makes one.
  std::string world_name = {};     // "world" if it is empty.
};

// A group that is being formed. The event loop's lock guards it until `resolved` is set.
struct PendingGroup {
  std::atomic<bool> resolved{false};  // Set with release order, for done().
  std::shared_ptr<GroupCore> group;
  std::optional<Failure> failure;
  // Gives up forming, with the failure that it is passed. Callers hold the loop's lock.
  std::function<void(const Failure&)> cancel;

  // Whether it has failed, or the group can take calls. Needs no lock.
  bool done() const {
    return resolved.load(std::memory_order_acquire) && (group == nullptr || group->ready());
  }
};

// What each context has for itself, although contexts share one ProtocolStack: its engine, and the
// services that its groups use.
struct ContextServices {
  ContextServices(Messenger& messenger, GroupResolver& resolver, Pool& pool, Trace& trace,
                  const StackOptions& options, Engine* borrowed = nullptr);

  std::optional<Engine> own_engine;  // Empty if the services use a borrowed one.
  GroupServices services;
};

// Owns one rank's protocols and open groups, and wires them to the loop and the transport that it
// is given, real or simulated. The loop's lock guards it, and callers hold that lock unless a
// function says otherwise. Only stop_threads() blocks.
class ProtocolStack {
 public:
  ProtocolStack(Loop& loop, Transport& transport, ProcessId rank, StackOptions options);

  // Asks rank 0 for admission to the job, which yields the world, the group of all ranks. Call it
  // once, before anything else.
  std::shared_ptr<PendingGroup> join(Process self, const std::string& leader_address,
                                     Seconds timeout);
  // The group borrows `services`.
  std::shared_ptr<PendingGroup> form(GroupRequest request, Seconds timeout,
                                     const GroupServices& services);
  // Forms a group of the survivors of `group`, which must outlive the forming.
  std::shared_ptr<PendingGroup> shrink(GroupCore& group, const std::vector<Rank>& exclude,
                                       std::string name, Seconds timeout);

  const Messenger& messenger() const { return messenger_; }
  Messenger& messenger() { return messenger_; }
  // What this rank is for, such as "server 1", for `plait status` and the trace.
  const std::string& role() const { return role_; }
  void add_role(const std::string& role);
  // For `plait status`: counts the collectives that the guard has seen another backend make.
  void set_guarded_collectives(std::function<uint64_t()> count) {
    guarded_collectives_ = std::move(count);
  }
  uint64_t guarded_collectives() const { return guarded_collectives_ ? guarded_collectives_() : 0; }

  // `with_context` tells the peers that the group's context closes too.
  void close(GroupCore& group, bool with_context = false);
  const std::vector<std::shared_ptr<GroupCore>>& open_groups() const { return groups_; }
  // Closes all groups, cancels those being formed, and tells the peers that this rank is leaving
  // the job.
  void leave();
  // For a loop that has failed: ends all calls and tells nobody. Allocates nothing.
  void abandon(const Failure& failure);

  // These need no lock, though what they return may.
  Trace& trace() { return trace_; }
  ClusterSync& cluster_sync() { return cluster_sync_; }
  ControllerRpc& controller_rpc() { return controller_rpc_; }
  KeyedMailbox& table_mailbox() { return table_mailbox_; }
  std::atomic<bool>& in_cluster_sync() { return in_cluster_sync_; }
  // Needs no lock, but a world that has formed.
  Pool& pool() { return *pool_; }

  // These take the lock themselves, and need a world that has formed.
  std::shared_ptr<ContextServices> world_services();
  std::shared_ptr<ContextServices> add_services();
  // The own engine of `services` must have been shut down.
  void remove_services(const ContextServices& services) noexcept;
  // Ends the threads of all engines and of the pool. The loop's lock must not be held. Throws only
  // an interrupt.
  void stop_threads(bool interruptible);

 private:
  std::shared_ptr<PendingGroup> new_pending_group() const;
  // The callback that resolves `pending`. `group_timeout` also bounds the wait for the group's
  // workspaces (its shared memory), counted from now if `timed_from_now`, and else from when the
  // members are known. `services` is null for the world, whose services cannot be made before the
  // roster (the list of the job's processes) has come.
  OnFormed on_formed(std::shared_ptr<PendingGroup> pending, Seconds group_timeout,
                     bool timed_from_now, const GroupServices* services);
  const GroupServices& start_services();

  const StackOptions options_;
  Trace trace_;
  Messenger messenger_;
  GroupResolver resolver_;
  WaitProbe wait_probe_{messenger_};
  ClusterSync cluster_sync_{messenger_};
  ControllerRpc controller_rpc_{messenger_};
  KeyedMailbox table_mailbox_{messenger_, kTableGroup, MessageKind::ps};
  std::atomic<bool> in_cluster_sync_{false};  // A thread is in Context::cluster_sync().
  std::optional<Admission> admission_;
  // Made once the roster tells how many ranks share this host.
  std::optional<Pool> pool_;
  std::vector<std::shared_ptr<ContextServices>> contexts_;  // Oldest first.
  std::vector<std::shared_ptr<GroupCore>> groups_;
  std::string role_;
  std::function<uint64_t()> guarded_collectives_;
  bool left_ = false;
};

// What calls on a context that is closed fail with.
Failure context_closed();

}  // namespace plait
