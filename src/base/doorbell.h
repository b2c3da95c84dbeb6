#pragma once

#include <atomic>

#include "base/wait.h"

namespace plait {

// Topics: the kinds of event, one bit each, that a sleeping thread can ask to be woken for.
inline constexpr Topics kWorkspaceTopic = 1;  // A rank of this host advanced in a collective.
inline constexpr Topics kMessageTopic = 2;    // A message came, or there is room to send one.
inline constexpr Topics kUrgentTopic = 4;     // Something that even an idle rank must handle.
inline constexpr Topics kLocalTopic = 8;      // Another thread of this rank ran the event loop.

// Lets other threads and processes wake a rank's sleeping threads. It consists of atomics only, so
// it can lie in memory that the ranks of a host share. All zeros is its initial state.
struct Doorbell {
  // Threads that wait for a result sleep here.
  EventCount wakeup;
  // What the event loop's own thread, which sleeps in epoll, wants to be woken for.
  std::atomic<Topics> thread_topics{0};

  // Wakes the sleepers on `wakeup`, if one waits for `topics`. Call EventCount::full_fence() first.
  // Returns whether the caller must also wake the loop's thread, through that thread's eventfd.
  [[nodiscard]] bool notify_fenced(Topics topics) {
    wakeup.notify_fenced(topics);
    return (thread_topics.load(std::memory_order_relaxed) & topics) != 0 &&
           thread_topics.exchange(0) != 0;
  }
};

}  // namespace plait
