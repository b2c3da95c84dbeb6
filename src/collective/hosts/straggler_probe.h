#pragma once

#include <map>
#include <vector>

#include "collective/call.h"
#include "collective/hosts/wires.h"

namespace plait {

// A member that holds up a call.
struct Straggler {
  enum class State : uint32_t { silent, before_first_call, after_call };

  Rank member;
  State state = State::silent;
  Fingerprint last_call = {};
  uint32_t unused = 0;
  uint64_t last_count = 0;
};

// Finds who holds up a call that spans hosts, where a member sees only its few partners. It asks
// those that it waits for, and they pass on what they have found in turn. So the truth spreads by
// a hop each tick, over connections that exist anyway.
class Inquiry {
 public:
  Inquiry(Channel& channel, Lane lane) : channel_(channel), lane_(lane) {}

  void begin(const Fingerprint& fingerprint, uint64_t count);
  void end() { running_ = false; }

  // `awaited` are the members that this one waits for directly.
  void tick(const std::vector<Rank>& awaited);
  void on_message(Rank member, MessageKind kind, Reader& body, const std::vector<Rank>& awaited);
  // Whether a member has asked about a call that this one has yet to begin.
  bool is_awaited() const { return !running_ && latest_asked_ > calls_; }
  // Whether the call is half a second old, and one of them is silent.
  bool has_gone_quiet(const std::vector<Rank>& awaited) const;
  // By member. Empty if all who are awaited have answered that they are at work.
  std::vector<Straggler> stragglers(const std::vector<Rank>& awaited) const;

 private:
  struct Head {
    Lane lane;
    uint64_t call;
  };
  struct Answer {
    int round;
    std::vector<Straggler> stragglers;
  };

  bool is_silent(Rank member) const;

  Channel& channel_;
  const Lane lane_;
  uint64_t calls_ = 0;
  uint64_t latest_asked_ = 0;
  bool running_ = false;
  Fingerprint fingerprint_;
  uint64_t count_ = 0;
  int ticks_ = 0;
  int rounds_ = 0;
  std::map<Rank, Answer> answers_;
};

}  // namespace plait
