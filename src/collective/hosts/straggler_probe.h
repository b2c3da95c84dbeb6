#pragma once

#include <map>
#include <vector>

#include "collective/call.h"
#include "collective/hosts/leader_streams.h"

namespace plait {

// A member that holds up a call. This record travels between members.
struct Straggler {
  // `silent`: it does not answer probes. Otherwise it has yet to begin the call, and has made no
  // call so far or an earlier one.
  enum class State : uint32_t { silent, before_first_call, after_call };

  MemberIndex member;
  State state = State::silent;
  Fingerprint last_call = {};  // With last_count, only for State::after_call.
  uint32_t unused = 0;
  uint64_t last_count = 0;
};

// Finds who holds up a collective that spans hosts, where a member sees only its few partners. The
// member asks those that it waits for, and they answer with what they have found in turn. So the
// late member's name spreads by a hop each tick (kTick), over connections that exist anyway.
// Callers hold the event loop's lock, which guards it.
class StragglerProbe {
 public:
  StragglerProbe(Channel& channel, CallOrder order) : channel_(channel), order_(order) {}

  // These two bracket each call. The arguments describe the call to members that ask; `count` is
  // its elements.
  void begin(const Fingerprint& fingerprint, uint64_t count);
  void end() { running_ = false; }

  // `awaited` are the members that this one waits for directly.
  void tick(const std::vector<Rank>& awaited);
  void on_message(MemberIndex member, MessageKind kind, Reader& body,
                  const std::vector<Rank>& awaited);
  // Whether a member has asked about a call that this one has yet to begin.
  bool is_awaited() const { return !running_ && latest_asked_ > calls_; }
  // Whether the call is half a second old, and one of the awaited members does not answer.
  bool has_gone_quiet(const std::vector<Rank>& awaited) const;
  // Sorted by member. Empty if all the awaited members have answered that they hold up nothing.
  std::vector<Straggler> stragglers(const std::vector<Rank>& awaited) const;

 private:
  // Starts a `probe` and its answer, `stragglers`.
  struct Head {
    CallOrder order;
    uint64_t call;  // The number of the call that the asker is in.
  };
  struct Answer {
    int round;  // The value of rounds_ when it came.
    std::vector<Straggler> stragglers;
  };

  bool is_silent(MemberIndex member) const;

  Channel& channel_;
  const CallOrder order_;
  uint64_t calls_ = 0;         // How many have begun.
  uint64_t latest_asked_ = 0;  // The highest call that another member has asked about.
  bool running_ = false;
  Fingerprint fingerprint_;  // This and count_ describe the latest call.
  uint64_t count_ = 0;
  int ticks_ = 0;                   // Since that call began.
  int rounds_ = 0;                  // Of probes sent.
  std::map<Rank, Answer> answers_;  // The latest of each member, about the current call.
};

}  // namespace plait
