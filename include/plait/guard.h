#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plait/context.h"
#include "plait/export.h"
#include "plait/types.h"

// The guard checks calls that another library carries out, such as NCCL; see docs/guard.md. This
// header is installed for the PyTorch adapter, and is not part of the API.

namespace plait::guard {

enum class Mode : uint8_t {
  warn,    // Only reports.
  stop,    // Also holds back the optimiser's step, raises, and frees ranks that are stuck.
  strict,  // Also checks each call before its launch.
};

enum class Operation : uint8_t {
  all_reduce,
  reduce,
  broadcast,
  all_gather,
  gather,
  scatter,
  reduce_scatter,
  all_to_all,
  barrier,
  monitored_barrier,
  send,
  recv,
};

inline constexpr Rank kAnyMember = -1;

// How many elements a call sends to each member, or receives from each.
struct Parts {
  int64_t each = 0;                  // Counts if there is no list,
  Rank only = kAnyMember;            // for this member alone, or else for all.
  std::vector<int64_t> listed = {};  // By member.
};

// What one member asks of the backend. Ranks are positions in the group.
struct Call {
  Operation operation = Operation::barrier;
  std::string_view type = {};       // Both texts must outlive the guard.
  std::string_view reduction = {};  // Empty for none.
  // Elements. Members must agree on it unless the call has parts, which are compared instead.
  int64_t count = 0;
  uint32_t tensors = 1;    // More in a coalesced call, whose `layout` is then a hash of their
  uint64_t layout = 0;     // types and sizes.
  Rank peer = kAnyMember;  // The root, or the other end of a send or a receive.
  int64_t tag = 0;
  Parts sends = {};
  Parts receives = {};
  bool on_device = false;  // Waiting for it may hold up only a device's stream, and no thread.
};

struct GuardOptions {
  Mode mode = Mode::stop;
  // Makes the calls on the group of that id fail. It runs on a thread of its own, and may block.
  std::function<void(uint64_t group)> abort = nullptr;
  // Marks the work that is queued on the devices now, and returns a function that says whether that
  // work has finished. It runs on a thread of its own, and only if a hang is suspected.
  std::function<std::function<bool()>()> mark_devices = nullptr;
  // The longest timeout of the backends. The guard's own waits last that long, or as long as the
  // context's timeout if that is more. It runs on the waiting thread.
  std::function<Seconds()> longest_timeout = nullptr;
};

// Where a backend has thrown. A wait with a timeout of its own may only have been a poll.
enum class Stage : uint8_t { launch, wait, timed_wait };

struct WatchedGroup;
struct Record;
using RecordPtr = std::shared_ptr<Record>;

// One rank's guard. Safe on any thread, but not in a forked child. Except in Mode::warn, a function
// that is said to check throws what the guard has found: MismatchError, PeerError or TimeoutError.
class PLAIT_API Guard {
 public:
  // Joins a job of its own, as a Context does, and so waits for all ranks.
  Guard(const ContextOptions& context, GuardOptions options);
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;
  ~Guard();

  // Calls pair up between members that give the same `id` and the same `members`, which are ranks
  // of the job. Reports show `name`.
  std::shared_ptr<WatchedGroup> watch(std::string_view id, std::string name,
                                      std::vector<Rank> members);
  static uint64_t id_of(const WatchedGroup& group);

  // Call it before the launch. It throws as check() does. If it returns, launch the call whatever
  // has been found since, for other ranks may have queued a step behind it. `in_backward` says that
  // the calling thread works for the one that made the guard.
  RecordPtr record(const std::shared_ptr<WatchedGroup>& group, Call call, bool in_backward);
  // The calling thread is inside the backend for `call` until end_wait() gets the result.
  // `has_timeout` says that it may give up soon, and go on. Call check() after this, not
  // before: a thread then either sees a finding or is seen as stuck.
  uint64_t begin_wait(const RecordPtr& call, bool has_timeout, bool in_backward);
  void end_wait(uint64_t wait) noexcept;
  // What the program does from now on may use the call's result. For a receive from any member,
  // `source` is the sender.
  void complete(const RecordPtr& call, Rank source = kAnyMember);
  // The program will wait for the call where the guard cannot see. It counts as complete from the
  // next verify() on.
  void complete_unseen(const RecordPtr& call);
  // The backend has thrown. Waits briefly to learn why, and returns the report to raise, if there
  // is one. `call` is null if the process is about to abort.
  std::optional<std::string> explain(const RecordPtr& call, Stage stage);

  // Throws what has been found, without waiting.
  void check(const RecordPtr& call);
  // Waits until this rank's calls so far, and all calls that fed them, are known to agree, and
  // throws as check() does. It does nothing in Mode::warn.
  void verify();
  // Call it before shutting down a backend that cannot be aborted meanwhile. Gives the last calls
  // up to two seconds to be compared, and waits for the aborts that findings have started.
  void await_aborts();
  // Gives the last calls up to two seconds to be compared, and leaves the job. Returns the
  // report of a finding that ends the job, if this rank has never raised it.
  std::optional<std::string> close();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace plait::guard
