#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/coroutine.h"
#include "collective/hosts/lanes.h"

// Overlaps the segments of a large call between hosts in time. All state is in the coroutines, and
// whoever polls those holds the event loop's lock. They always return true.

namespace plait {

// Holds at most one coroutine, which its owner polls alongside others.
class ConcurrentRoutine {
 public:
  void start(Coroutine<bool> routine) {
    routine_.emplace(std::move(routine));
    poll();
  }
  // Returns whether it made progress.
  bool poll() { return routine_ && !routine_->done() && routine_->poll(); }
  // Throws what the coroutine has thrown. Call it after each poll(), or the other coroutines might
  // wait for ever for one that has failed.
  bool running() {
    if (routine_ && routine_->done()) {
      routine_->result();
      routine_.reset();
    }
    return routine_.has_value();
  }

 private:
  std::optional<Coroutine<bool>> routine_;
};

// Runs two coroutines side by side.
inline Coroutine<bool> run_both(Coroutine<bool> first, Coroutine<bool> second) {
  std::array<ConcurrentRoutine, 2> routines;
  routines[0].start(std::move(first));
  routines[1].start(std::move(second));
  const auto advance = [&] {
    return std::ranges::count_if(routines, &ConcurrentRoutine::poll) != 0;
  };
  while (std::ranges::count_if(routines, &ConcurrentRoutine::running) != 0) co_await Until(advance);
  co_return true;
}

// Takes each of `stages.segments()` through three stages: collect() within the host, exchange()
// between hosts, and spread() within the host. Up to `stages.depth()` segments are exchanged at a
// time, so that some use the link while others wait for an answer. Meanwhile the host spreads the
// one before them and then collects the one after them. So a segment may reuse the buffer of the
// one that is depth() + 1 earlier.
template <typename Stages>
Coroutine<bool> run_in_segments(Stages stages) {
  const size_t count = stages.segments();
  const size_t depth = stages.depth();
  std::array<ConcurrentRoutine, Lanes::kMaxDepth> exchanges;  // By segment % depth.
  ConcurrentRoutine on_host;
  bool collecting = false;  // Whether on_host was last given a collect().
  // How many segments have begun each stage, and how many have ended their exchange.
  size_t collected = 0;
  size_t posted = 0;
  size_t exchanged = 0;
  size_t spread = 0;

  const auto advance = [&] {
    bool moved = false;
    // The oldest segment goes first, and so gets what room the transport has.
    for (size_t segment = exchanged; segment < posted; ++segment) {
      moved |= exchanges[segment % depth].poll();
    }
    return on_host.poll() || moved;
  };
  while (spread < count || on_host.running()) {
    for (size_t segment = exchanged; segment < posted; ++segment) {
      if (!exchanges[segment % depth].running() && segment == exchanged) ++exchanged;
    }
    const bool host_is_busy = on_host.running();
    // All members of a host take its stages in the same order, since collect() always goes first.
    if (posted < collected - (collecting && host_is_busy ? 1 : 0) && posted < exchanged + depth) {
      exchanges[posted % depth].start(stages.exchange(posted));
      ++posted;
    } else if (!host_is_busy && collected < count && collected <= spread + depth) {
      collecting = true;
      on_host.start(stages.collect(collected++));
    } else if (!host_is_busy && spread < exchanged) {
      collecting = false;
      on_host.start(stages.spread(spread++));
    } else {
      co_await Until(advance);
    }
  }
  co_return true;
}

}  // namespace plait
