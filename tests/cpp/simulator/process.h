#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "base/loop.h"
#include "simulator/timeline.h"
#include "transport/window.h"

namespace plait::sim {

// A process's arrays. They stay until the simulation ends, so that late accesses can be seen.
class Memory {
 public:
  // Small, so that small arrays have whole pages.
  static constexpr size_t kPageBytes = 256;

  // Zeroed and aligned to a page. `shared` is what Context::empty() gives.
  std::byte* allocate(size_t size_bytes, bool shared);

  SharedBuffer locate(const void* data, size_t size_bytes) const;
  static std::byte* map(const SharedBuffer& buffer);
  // A heap cannot be remapped, so peers still reach revoked pages. Checks must skip those.
  void revoke(void* data, size_t size_bytes);
  bool revoked(const void* place) const;

 private:
  struct alignas(kPageBytes) Page {
    std::byte bytes[kPageBytes];
  };
  struct Allocation {
    std::vector<Page> pages;
    bool shared;
  };

  std::map<uintptr_t, Allocation, std::greater<>> allocations_;
  std::set<uintptr_t> revoked_pages_;
};

// A loop and its thread. Like the real thread it runs only when it is notified of a topic that it
// has asked for, when a descriptor would be readable, or when its timer is due.
class SimProcess {
 public:
  // It runs up to `wake_delay` after it was woken, and now and then 20 times that.
  SimProcess(Timeline& timeline, int id, uint64_t host, Duration wake_delay);

  int id() const { return id_; }
  uint64_t host() const { return host_; }
  Timeline& timeline() const { return timeline_; }
  Loop& loop() { return loop_; }
  Memory& memory() { return memory_; }

  // Runs after each Loop::serve(), without the loop's lock.
  void set_after_serve(std::function<void()> action) { after_serve_ = std::move(action); }

  void wake();
  void notify(Topics topics) {
    if (doorbell_.notify_fenced(topics)) wake();
  }

  // As SIGSTOP, and SIGCONT `duration` later.
  void stall(Duration duration);
  Duration stalled_in_all() const { return stalled_in_all_; }
  // It never runs again.
  void end() { ended_ = true; }
  bool ended() const { return ended_; }

 private:
  void run();

  Timeline& timeline_;
  const int id_;
  const uint64_t host_;
  const Duration wake_delay_;
  Doorbell doorbell_;
  Loop loop_;
  Memory memory_;
  std::function<void()> after_serve_;

  bool woken_ = false;
  bool ended_ = false;
  Time timer_ = kNever;
  Time stalled_until_{};
  Duration stalled_in_all_{};
};

}  // namespace plait::sim
