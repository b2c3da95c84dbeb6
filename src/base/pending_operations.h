#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/failure.h"
#include "base/text.h"

// The registry of everything that a rank waits for. Timeouts, warnings about long waits, the choice
// of ranks to blame, `plait status` and the trace all read it. It belongs to the event loop
// (loop.h). Callers hold that loop's lock, which guards the registry and its entries.

namespace plait {

class PendingOperations;
class Trace;

// What an operation is and whom it waits for, at one moment. Ranks are those of the world. A
// message reads:
//   <subject> of group "<group>": <who> waited 60 s in <call> at <call_site> for <missing><detail>
struct WaitReport {
  std::string subject;                              // "collective #41", or "cluster_sync".
  std::optional<std::string> group = std::nullopt;  // The group's name.
  std::string call = {};                            // "barrier()".
  std::vector<Rank> missing = {};                   // The ranks that it waits for.
  std::string role = {};                            // Of the missing ranks, such as "server 0".
  std::string detail = {};
  std::string who = {};  // "ranks 0-2". Empty means this rank.
  bool warns = true;     // False if another rank prints the warning for all.
  // The operation waits for this rank's own engine instructions or calls on groups. The blame then
  // goes to the ranks that those wait for.
  bool local = false;
  std::string call_site = {};  // "train.py:88", where the program made the call. May be empty.

  // 'barrier() at train.py:88, collective #41 of group "world"'.
  std::string title() const;
};

// "barrier() at train.py:88", or `what` alone if `call_site` is empty.
std::string with_call_site(std::string what, std::string_view call_site);

// One entry of the registry, from start() until end() or its destruction.
class PendingOperation {
 public:
  enum class Kind : uint8_t {
    blocking,    // A thread of the program waits for it.
    background,  // The program may be doing something else meanwhile.
    idle,        // Waiting is its normal state, as for a server: it is shown, but never warns.
  };

  // The protocol that the operation belongs to.
  class Owner {
   public:
    virtual ~Owner() = default;
    // Must not start or end any operation.
    virtual WaitReport describe(const PendingOperation& operation) const = 0;
    // The deadline has passed. Called once, unless the operation is started anew.
    virtual void on_timeout(PendingOperation& operation) = 0;
  };

  PendingOperation() = default;
  PendingOperation(PendingOperations& registry, Owner& owner, Kind kind) {
    attach(registry, owner, kind);
  }
  PendingOperation(const PendingOperation&) = delete;
  PendingOperation& operator=(const PendingOperation&) = delete;
  ~PendingOperation() { end(); }

  // Borrows the registry and the owner. Call it before start().
  void attach(PendingOperations& registry, Owner& owner, Kind kind);
  // Registers the operation as waiting since `now`, unless it is registered already. Then sets its
  // deadline to `timeout` after `now`, if that is earlier than the current deadline.
  void start(Time now, Seconds timeout = Seconds::max());
  // Unregisters the operation, and resets its deadline and its warning.
  void end() noexcept {
    if (started()) unregister();
  }

  bool started() const { return start_ != kNever; }
  Time deadline() const { return deadline_; }
  // The time since start(). It stops at the deadline, so that messages give the timeout that the
  // user set.
  Seconds waited(Time now) const { return std::min(now, deadline_) - start_; }
  Kind kind() const { return kind_; }
  void set_kind(Kind kind) { kind_ = kind; }
  // A thread of the program may wait for it where Plait cannot see, as in a future of PyTorch's.
  void set_awaited_elsewhere() { awaited_elsewhere_ = true; }
  const Owner* owner() const { return owner_; }
  WaitReport report() const;

  // The timeout failure for a deadline that has passed. If the missing ranks wait for others in
  // turn, it names and blames the ranks at the end of that chain. A `subject` that is not empty
  // replaces the report's subject.
  Failure timeout_failure(std::string_view subject = {}) const;

 private:
  friend class PendingOperations;

  void unregister() noexcept;

  PendingOperations* registry_ = nullptr;
  Owner* owner_ = nullptr;
  PendingOperation* older_ = nullptr;
  PendingOperation* newer_ = nullptr;
  Time start_ = kNever;
  Time deadline_ = kNever;
  Kind kind_ = Kind::background;
  bool awaited_elsewhere_ = false;
  bool warned_ = false;
  bool expired_ = false;
  std::shared_ptr<const std::string> call_site_;  // See PendingOperations::CallSiteScope.
  // The name and detail of its span in the trace, as of the latest tick.
  std::unique_ptr<std::pair<std::string, std::string>> span_;
};

// When and how to warn about a long wait.
struct WarningPolicy {
  Seconds after{60};
  std::function<void(std::string_view)> print = warn;
};

// The started operations, as a doubly linked list in the order of their start.
class PendingOperations {
 public:
  // The end of a chain of ranks that wait for each other, as they have reported it.
  struct RootCause {
    std::vector<Rank> ranks;  // They wait for nobody. Empty if all wait for one another.
    std::string chain;        // '; rank 1 waits for rank 2 in ...', for each rank in between.
  };
  // The registry's view of the other ranks.
  class Peers {
   public:
    virtual ~Peers() = default;
    // "rank 3 (host b, pid 912)".
    virtual std::string describe(std::span<const Rank> ranks) const = 0;
    // Asks those ranks whom they wait for in turn.
    virtual void probe(std::span<const Rank> ranks) = 0;
    // Follows the chain of waits from the `missing` ranks. Nothing unless one of them is known to
    // have been waiting for others during much of `waited`.
    virtual std::optional<RootCause> root_cause(std::span<const Rank> missing,
                                                Seconds waited) const = 0;
  };

  struct Entry {
    const PendingOperation* operation;
    WaitReport report;
  };

  // The operations that start while it lives report `call_site`. It is for protocols that know
  // nothing of their caller, and must not outlast the hold of the loop's lock.
  class CallSiteScope {
   public:
    CallSiteScope(PendingOperations& registry, std::string call_site) : registry_(registry) {
      registry_.scope_call_site_ = std::make_shared<const std::string>(std::move(call_site));
    }
    CallSiteScope(const CallSiteScope&) = delete;
    CallSiteScope& operator=(const CallSiteScope&) = delete;
    ~CallSiteScope() { registry_.scope_call_site_.reset(); }

   private:
    PendingOperations& registry_;
  };

  PendingOperations() = default;
  PendingOperations(const PendingOperations&) = delete;
  PendingOperations& operator=(const PendingOperations&) = delete;
  ~PendingOperations();

  // Call these four before the first wait.
  void set_rank(Rank rank) { rank_ = rank; }
  void set_warnings(WarningPolicy warnings) { warnings_ = std::move(warnings); }
  void set_interrupt_check(std::function<void()> check) { check_interrupt_ = std::move(check); }
  void set_call_site_hook(std::function<std::string()> hook) { call_site_hook_ = std::move(hook); }
  // Both are borrowed, and may be null.
  void set_peers(Peers* peers) { peers_ = peers; }
  void set_trace(Trace* trace) { trace_ = trace; }

  // Throws if the program wants the calling thread's wait to end, as on Ctrl-C. It may run any code
  // of the program's, so the loop's lock must NOT be held.
  void check_interrupt() const {
    if (check_interrupt_) check_interrupt_();
  }
  // Where the program made the calling thread's current call, or an empty text. It asks the
  // program, so here too the loop's lock must NOT be held.
  std::string find_call_site() const;

  // Warns of the operations that have waited long, and calls Owner::on_timeout() for those whose
  // deadline has passed.
  void tick(Time now);

  // At most `limit` operations: blocking ones first, oldest first, and only a few of each owner.
  std::vector<Entry> list(size_t limit) const;
  // The oldest wait for other ranks that blocks a thread of the program. If there is none, the
  // oldest that may do so unseen; see set_awaited_elsewhere().
  std::optional<Entry> blocked_on() const;

 private:
  friend class PendingOperation;

  Failure explain(WaitReport report, Seconds waited) const;
  std::optional<Entry> oldest_awaiting_peers(PendingOperation::Kind kind,
                                             bool if_awaited_elsewhere = false) const;
  bool is_warning_due(const PendingOperation& op, Time now) const;
  void probe_ahead(Time now);
  void warn_of_long_waits(Time now);
  void sample_for_trace();
  void expire(Time now);

  Rank rank_ = 0;
  WarningPolicy warnings_;
  std::function<void()> check_interrupt_;
  std::function<std::string()> call_site_hook_;
  std::shared_ptr<const std::string> scope_call_site_;
  Peers* peers_ = nullptr;
  Trace* trace_ = nullptr;
  PendingOperation* oldest_ = nullptr;
  PendingOperation* newest_ = nullptr;
};

}  // namespace plait
