#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <set>

#include "guard/coordinator.h"
#include "guard/recorder.h"

namespace plait::guard {

// Every rank's side of the guard's protocol. It sends the Recorder's events and waits to the
// coordinator, registers the long waits as pending operations, and decides whether this rank is
// stuck for a rank that has departed. On the lowest remaining rank it runs the Coordinator too.
// Callers hold the event loop's lock, which guards it; only findings() needs no lock.
class Agent final : private GroupMailbox, private Loop::Pollable, private PendingOperation::Owner {
 public:
  // The agent calls these under the loop's lock.
  class Delegate {
   public:
    virtual ~Delegate() = default;
    // The Recorder has this new failure. `group` is null if it is one of the whole job.
    virtual void on_failure(const Failure& failure, const WatchedGroup* group) = 0;
    // Find out whether the devices finish their present work within the grace period, and then
    // call on_probed().
    virtual void probe_devices() = 0;
    virtual bool is_thread_alive(int thread) const = 0;
  };

  // Borrows the three references. The world must have formed, and every rank must have its agent
  // before any rank records a call.
  Agent(Messenger& messenger, Recorder& recorder, Delegate& delegate, Policy policy);
  ~Agent() override;

  // Sends what the Recorder has. Call it after beginning one of the guard's own waits.
  void send_update();
  // Call it before leaving the job, if calls that this rank has made may never run.
  void abandon_calls();
  void on_probed(bool drained);
  const Policy& policy() const { return policy_; }
  // How many findings the coordinator has sent.
  int findings() const { return findings_.load(std::memory_order_acquire); }

  // The report for a call that cannot go on because partners have departed, if any have.
  std::optional<Failure> blame_departures(const Record& record) const;
  // Names the ranks that this wait still lacks. Nothing if there are none, or if they are unknown.
  std::optional<Failure> blame_late_ranks(uint64_t wait) const;

 private:
  // A wait that has lasted a tick. The one with the id kDeviceWait is the device's.
  struct LongWait {
    PendingOperation operation;
    RecordPtr record;
    std::string call_site;  // Of a verification.
    WaitState::Kind kind = WaitState::Kind::backend;
    std::optional<Stall> stall;  // Nothing until the coordinator has answered.
    Time orphaned_since = kNever;
  };

  void on_message(ProcessId sender, MessageKind kind, Reader& body) override;
  void on_departures(std::span<const Rank> ranks) override;
  bool poll() override { return false; }
  void tick(Time now) override;
  // It always ticks, and all its messages are urgent.
  Topics topics() const override { return kLocalTopic; }
  WaitReport describe(const PendingOperation& operation) const override;
  void on_timeout(PendingOperation& /*operation*/) override {}

  void on_progress(const Progress& progress);
  void on_finding(ProcessId sender, const Failure& finding);
  void relay(ProcessId sender, const Failure& finding);
  void track_long_waits(Time now);
  std::vector<WaitState> waits_to_report() const;

  bool has_departed(std::span<const Rank> ranks) const;
  // Whether any has departed without being known to have finished its calls.
  bool has_lost(std::span<const Rank> ranks) const;
  void watch_orphaned_waits(Time now);
  std::vector<RecordPtr> orphaned_device_calls() const;
  void watch_devices();
  void release_passes();
  void fail_group(const Record& record);

  Messenger& messenger_;
  Recorder& recorder_;
  Delegate& delegate_;
  const Policy policy_;
  ProcessId coordinator_rank_ = 0;
  std::optional<Coordinator> coordinator_;
  std::atomic<int> findings_{0};
  std::optional<Failure> last_finding_;

  std::set<Rank> abandoning_;

  bool was_polled_ = false;  // By a rank that is not yet known to be the coordinator.
  std::vector<WaitState> reported_waits_;
  std::vector<uint64_t> young_waits_;  // Those that the last tick saw for the first time.
  std::map<uint64_t, LongWait> long_waits_;
  std::vector<uint64_t> held_passes_;  // While it is unknown whether a device is stuck.
  bool probing_ = false;
  bool device_stuck_ = false;
  bool reported_device_stuck_ = false;
};

}  // namespace plait::guard
