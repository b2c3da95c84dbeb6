#pragma once

#include <functional>
#include <list>
#include <set>
#include <vector>

#include "guard/deadlocks.h"
#include "guard/report_builder.h"
#include "guard/straggler_detector.h"

namespace plait::guard {

struct Policy {
  Mode mode = Mode::stop;
  // How long ranks must be stuck, in a cycle or for a departed rank, before that is a finding.
  Seconds grace_period{5};
  Seconds straggler_period{60};
  std::function<void(std::string_view)> report = plait::warn;  // Prints a finding.
  std::function<void(std::string_view)> warn = plait::warn;
};

// The part of the guard that runs on one rank only, the lowest that has not departed. It gives the
// ranks' events to a Matcher, ends their verifications, tells them whom they wait for, and sends
// all of them its findings. The event loop's lock guards it.
class Coordinator final : private Matcher::Listener {
 public:
  // Borrows `messenger` and `policy`.
  Coordinator(Messenger& messenger, const Policy& policy);

  // Throws Error if the message is malformed.
  void on_message(ProcessId sender, Subject subject, Reader& body);
  void on_departures(std::span<const Rank> ranks);
  void tick(Time now);

 private:
  struct KnownWait {
    WaitState state;
    uint64_t steps;  // Matcher::steps() when it began.
    Time since;
    bool passed = false;
  };
  // The one wait of a rank that counts in the search for deadlocks.
  struct BlockedOn {
    enum class Kind : uint8_t {
      none,
      backend,
      guard,     // A verification, or the check before a launch.
      device,    // Its device waits for the data of a Matcher::Dependency.
      returned,  // The Dependency is not real, since the thread's wait has returned.
    };

    Kind kind = Kind::none;
    uint64_t wait = 0;
    uint64_t call = kNoCall;

    bool operator==(const BlockedOn&) const = default;
  };
  struct Peer {
    std::vector<KnownWait> waits;
    bool device_stuck = false;
    Duration clock_offset = Duration::max();  // From its clock to this rank's.
    Time offset_updated = {};
    uint64_t polled_for = kNoCall;  // It was asked to send a batch after this many calls.
    Rank wanted_by = -1;            // The rank for which it was polled.
    uint64_t unmet_call = kNoCall;  // That of its unmet dependency at the last tick.
    BlockedOn blocked_on = {};
    BlockedOn reported = {};
    Time deadlocked_since = kNever;
    Progress progress = {};  // What it was last sent.
  };

  void on_difference(const std::shared_ptr<Match>& match) override;
  void on_all_arrived(const Match& match) override { stragglers_.add(match); }
  void on_lost_track() override;

  void on_batch(ProcessId sender, Batch batch);
  void advance(std::vector<Rank> also = {});
  void serve_waits(ProcessId rank);
  void pass(ProcessId rank, KnownWait& wait);
  void poll_ranks(const std::vector<Rank>& ranks, Rank waiter = -1, ProcessId rank = 0,
                  uint64_t call = kNoCall);
  void send_progress(ProcessId rank);
  void poll_reports();

  std::vector<Stall> find_stalls(ProcessId rank, Time now, BlockedOn& blocked_on);
  void watch_stalls(Time now);
  // Returns whether it has ended any wait of the deadlock.
  bool release_guard_waits(const Deadlock& deadlock);
  bool may_be_under_way(const WaitState& wait) const;
  void report_if_stuck(const Deadlock& deadlock, Seconds age);

  Messenger& messenger_;
  const Policy& policy_;
  Matcher matcher_;
  StragglerDetector stragglers_;
  std::vector<Peer> peers_;  // By rank.
  std::list<ReportBuilder> reports_;
  bool has_ended_ = false;  // It has sent a finding that ends the job.
};

}  // namespace plait::guard
