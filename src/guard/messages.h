#pragma once

#include <string>
#include <vector>

#include "base/failure.h"
#include "cluster/messenger.h"
#include "plait/guard.h"

// What the ranks' agents and the guard's coordinator send each other; docs/formats.md gives the
// layouts. All are plain values. Each read() throws Error if its message is malformed.

namespace plait::guard {

// The first byte of a `guard` message.
enum class Subject : uint8_t {
  // To the coordinator.
  declaration,
  batch,
  description,
  // To an agent.
  progress,
  poll,     // Send a batch as soon as you have made this many calls in all (u64).
  query,    // Describe your call of this index (u64).
  finding,  // A Failure that ends the job.
  // To all. The sender is about to leave, and may not have finished its calls. It has no body.
  abandon,
};

void send(Messenger& messenger, ProcessId to, Subject subject, const Writer& body = {});

// How many of a rank's calls may await comparison. Older ones are covered only by the rolling hash.
inline constexpr size_t kMaxOpenCalls = 1 << 14;
// No call has this index.
inline constexpr uint64_t kNoCall = UINT64_MAX;
// The id of a wait of a rank's device. The waits of its threads count from 1.
inline constexpr uint64_t kDeviceWait = 0;

// Precedes a rank's first event on a group.
struct Declaration {
  uint64_t id;
  uint64_t made;  // The rank's collectives on the group that the coordinator will not be sent.
  std::string name;
  std::vector<Rank> members;

  static Declaration read(Reader& reader, const Roster& roster);
  void write(Writer& writer) const;
};

// Who must have reached a call before a rank can go on past it.
enum class Needs : uint8_t { nobody, source, all };

// One step of a rank's program. A rank numbers all its calls from 0; that is a call's "index".
struct Event {
  enum class Kind : uint8_t {
    made,
    completed,   // Later steps may use the result of `call`.
    probed,      // A probe of the devices has begun.
    drained,     // The devices have finished the calls that were completed before the probe.
    lost_track,  // A send or a receive is missing from the events.
  };
  enum Flag : uint8_t {
    on_device = 1,
    completed_at_once = 2,  // A `completed` event for this call follows directly.
    gated = 4,              // A later verification waits for it, even if it is not completed.
  };

  uint64_t call = 0;
  uint64_t group = 0;
  int64_t number = 0;  // A collective's number in its group, from 1; otherwise the tag.
  // For a collective it covers the group's earlier calls too. 0 matches any other.
  uint64_t hash = 0;
  uint64_t balance = 0;  // Of the parts of the group's calls so far; see PartKeys.
  Time time = {};
  uint32_t site = 0;  // A hash of the call site. 0 matches any other.
  Rank peer = kAnyMember;
  Kind kind = Kind::made;
  Operation operation = Operation::barrier;
  Needs needs = Needs::nobody;
  uint8_t flags = 0;
  uint32_t unused = 0;
};

// What a thread of the program is blocked in.
struct WaitState {
  enum class Kind : uint8_t {
    backend,
    verification,  // The guard holds it back until the calls below the index `call` agree.
    launch,        // The guard holds it back until `call` itself agrees.
  };

  uint64_t id = 0;  // From 1.
  uint64_t call = 0;
  uint64_t group = 0;  // These four are as in the call's Event.
  int64_t number = 0;
  Rank peer = kAnyMember;
  Operation operation = Operation::barrier;
  Kind kind = Kind::backend;
  uint8_t certain = 0;  // It has no timeout, and no other thread can make the rank's next call.
  uint8_t unused = 0;

  bool operator==(const WaitState&) const = default;
};

struct Batch {
  Time sent;
  std::vector<Event> events;
  std::vector<WaitState> waits = {};  // All of them, as of the last event.
  bool device_stuck = false;          // A probe has found that the device does not finish its work.

  static Batch read(Reader& reader);
  void write(Writer& writer) const;
};

// Whom a wait is waiting for.
struct Stall {
  uint64_t wait;  // Its id, or kDeviceWait.
  uint64_t call;
  std::vector<Rank> missing;
  bool warns = true;  // False if another rank prints the warning for the same call.
  bool in_cycle = false;

  bool operator==(const Stall&) const = default;
};

struct Progress {
  uint64_t settled = 0;          // The calls below this index need not be sent again.
  std::vector<uint64_t> passed;  // The ids of the guard's waits that may end.
  std::vector<Stall> stalls;     // All of them.

  static Progress read(Reader& reader, const Roster& roster);
  void write(Writer& writer) const;
};

// The answer to a query. `text` is empty if the rank no longer remembers the call.
struct Description {
  uint64_t call = 0;
  std::string text = {};      // "all_reduce(float32[8], sum) at train.py:88".
  std::string place = {};     // 'collective #3 of group "dp" (ranks 0-3)'.
  std::string previous = {};  // The text of the rank's collective before it on that group.
  uint64_t shape = 0;         // A hash of what members must agree on.
  // These three serve to recognise a skipped call.
  uint64_t identity = 0;   // A hash of this call and its call site.
  uint64_t successor = 0;  // The identity of the call that followed it, now or the last time.
  bool is_usual = false;   // It has followed the same previous call before.
  std::vector<int64_t> sends = {};  // By member. Empty if the call has no parts.
  std::vector<int64_t> receives = {};

  static Description read(Reader& reader);
  void write(Writer& writer) const;
};

}  // namespace plait::guard
