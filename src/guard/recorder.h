#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "base/pending_operations.h"
#include "guard/call.h"
#include "plait/mutex.h"

namespace plait::guard {

// A group as one of its members sees it. The Recorder's lock guards the fields that can change.
struct WatchedGroup {
  // Throws ArgumentError unless `rank` is among `members`.
  WatchedGroup(std::string_view id, std::string name, std::vector<Rank> members, ProcessId rank);

  const uint64_t id;
  const std::string name;
  const std::vector<Rank> members;
  const MemberIndex self;
  const PartKeys keys{members.size()};

  int64_t made = 0;  // Collectives so far, with their rolling hash and their balance.
  uint64_t hash = 0;
  uint64_t balance = 0;
  int open_receives = 0;
  int open_receives_from_any = 0;
  // A receive from any member was open beside another, so it is unknown which send each got.
  bool receives_are_ambiguous = false;
  std::optional<Failure> failure;
};

// One call of this rank. Only `completed` changes, under the Recorder's lock.
struct Record {
  std::shared_ptr<WatchedGroup> group;
  Call call;
  std::string call_site;
  Event event = {};
  bool completed = false;

  // "all_reduce(float32[8], sum) at train.py:88".
  std::string text() const;
  // 'collective #3 of group "dp" (ranks 0-3)'.
  std::string place() const;
  // Without the missing ranks.
  WaitReport wait_report() const;
  // The ranks that must take part: the members, or the other end of a send or a receive.
  std::span<const Rank> partners() const;
};

// A thread that is blocked. `record` is null for a verification.
struct Wait {
  WaitState state;
  RecordPtr record;
  int thread;
  bool has_timeout;
  std::atomic<bool>* passed;  // For the guard's own waits. It lives until end_wait().
  std::string call_site;      // Of a verification.
};

// Where the program's threads write down their calls and waits, and where the Agent collects them.
// It also holds what has been found. Safe on any thread. Its lock comes after the event loop's.
class Recorder {
 public:
  explicit Recorder(bool compares_call_sites) : compares_call_sites_(compares_call_sites) {}

  // For the program's threads; see Guard. `thread` is any number that tells them apart.
  void add_thread(int thread);
  std::shared_ptr<WatchedGroup> watch(std::string_view id, std::string name,
                                      std::vector<Rank> members, ProcessId rank);
  RecordPtr record(const std::shared_ptr<WatchedGroup>& group, Call call, std::string call_site,
                   Time now, int thread);
  void complete(const RecordPtr& record, Rank source = kAnyMember);
  void complete_unseen(const RecordPtr& record);
  void lose_track_of_transfers();
  // Returns the wait's id. A verification first completes the calls given to complete_unseen().
  uint64_t begin_wait(WaitState::Kind kind, RecordPtr record, int thread, bool has_timeout = false,
                      std::atomic<bool>* passed = nullptr, std::string call_site = {});
  void end_wait(uint64_t id) noexcept;
  // Whether no call has been made or completed since the last verification that passed.
  bool is_verified() const;
  // Whether the caller should have the Agent flush now. Takes no lock.
  bool wants_flush() const { return wants_flush_.load(std::memory_order_relaxed); }

  // Records a failure of `group`, or of the whole job if that is null. Returns false, and changes
  // nothing, if that has failed already.
  bool fail(const Failure& failure, WatchedGroup* group);
  bool has_failure() const { return has_failure_.load(std::memory_order_acquire); }
  bool job_has_failed() const { return job_has_failed_.load(std::memory_order_acquire); }
  bool has_failed(const WatchedGroup& group) const;
  // The failure of the job, or else that of `group`. If `group` is null, that of any group which
  // has not been raised yet. The result counts as raised.
  std::optional<Failure> take_failure(const WatchedGroup* group);
  std::optional<Failure> unraised_failure() const;

  // For the Agent.
  struct Update {
    std::vector<Declaration> declarations;
    std::vector<Event> events;
  };
  // What has happened since the last call.
  Update take_update();
  bool has_events() const;
  bool has_declarations() const;
  // Returns whether that many calls have been made. If not, wants_flush() holds once they have.
  bool flush_at(uint64_t calls);
  // Makes the next update all that a new coordinator needs.
  void start_over();
  void settle(uint64_t below);
  // drain() says that the devices have finished the calls that were completed before begin_probe().
  void begin_probe();
  void drain();
  uint64_t next_index() const;
  uint64_t collectives() const;
  // WaitState::certain is set by `is_alive`, which says whether a thread still exists.
  std::vector<Wait> waits(const std::function<bool(int)>& is_alive) const;
  void pass(uint64_t wait);
  // Null if the call has been forgotten.
  RecordPtr find(uint64_t index) const;
  Description describe(uint64_t index) const;
  // The last completed calls of healthy groups that a device may not have finished, one for each
  // set of partners.
  std::vector<RecordPtr> last_device_calls() const;
  std::vector<uint64_t> group_ids() const;

 private:
  RecordPtr append(RecordPtr record, Time now) PLAIT_REQUIRES(mutex_);
  void add_event(const Event& event) PLAIT_REQUIRES(mutex_);
  void mark_completed(const RecordPtr& record) PLAIT_REQUIRES(mutex_);
  void drop_oldest_record() PLAIT_REQUIRES(mutex_);
  RecordPtr find_locked(uint64_t index) const PLAIT_REQUIRES(mutex_);

  const bool compares_call_sites_;
  std::atomic<bool> wants_flush_{false};
  std::atomic<bool> has_failure_{false};
  std::atomic<bool> job_has_failed_{false};

  mutable Mutex mutex_;
  std::map<uint64_t, std::shared_ptr<WatchedGroup>> groups_ PLAIT_GUARDED_BY(mutex_);
  std::deque<RecordPtr> records_ PLAIT_GUARDED_BY(mutex_);  // The latest calls, without a gap.
  size_t listed_parts_ PLAIT_GUARDED_BY(mutex_) = 0;        // In `records_`.
  std::deque<RecordPtr> unseen_ PLAIT_GUARDED_BY(mutex_);
  Update update_ PLAIT_GUARDED_BY(mutex_);
  uint64_t flush_at_ PLAIT_GUARDED_BY(mutex_) = 0;
  uint64_t next_index_ PLAIT_GUARDED_BY(mutex_) = 0;
  uint64_t settled_ PLAIT_GUARDED_BY(mutex_) = 0;
  // By group, and by the peer of a send or a receive.
  std::map<std::pair<uint64_t, Rank>, RecordPtr> last_device_calls_ PLAIT_GUARDED_BY(mutex_);
  std::set<RecordPtr> probed_calls_ PLAIT_GUARDED_BY(mutex_);
  bool is_verified_ PLAIT_GUARDED_BY(mutex_) = true;
  // The id of the latest verification, or 0 if an event has followed it.
  uint64_t verifying_ PLAIT_GUARDED_BY(mutex_) = 0;
  std::vector<Wait> waits_ PLAIT_GUARDED_BY(mutex_);
  uint64_t last_wait_ PLAIT_GUARDED_BY(mutex_) = 0;
  mutable std::set<int> threads_ PLAIT_GUARDED_BY(mutex_);  // That have made calls.
  std::optional<Failure> job_failure_ PLAIT_GUARDED_BY(mutex_);
  std::optional<Failure> unraised_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::guard
