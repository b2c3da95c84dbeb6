#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <vector>

#include "base/fd.h"
#include "base/fork.h"
#include "plait/mutex.h"
#include "transport/shm/mapping.h"
#include "transport/window.h"

namespace plait {

class Neighbour;

// The start of an arena's file. Only its owner writes it.
struct ArenaHeader {
  // A random value, and where the owner keeps a copy in its private memory.
  struct Cookie {
    uint64_t value;
    uint64_t address;
  };

  Cookie cookie;
  // How many buffers have been freed that peers may have mapped. Release: it publishes `freed`.
  std::atomic<uint64_t> freed_count;
  // The offset of the nth of those buffers is entry n modulo the size.
  std::array<std::atomic<uint64_t>, 509> freed;
};

// The users' buffers that peers can map. All lie in one sparse file, which peers get when they
// connect, so neither allocating nor freeing needs a message. Offsets are never used twice: a
// peer's stale mapping holds no memory and can reach no later buffer. Safe on any thread.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  Arena();

  // Page-aligned memory, freed with the last copy of the pointer.
  std::shared_ptr<void> allocate(size_t size_bytes);

  // See Window.
  SharedBuffer locate(const void* data, size_t size_bytes);
  void revoke(void* data, size_t size_bytes);

  // Wakes that process whenever a located buffer is freed, so that it unmaps the buffer.
  void notify_of_frees(std::weak_ptr<const Neighbour> neighbour);

  const Fd& file() const { return file_; }

 private:
  struct Allocation {
    Mapping mapping;
    uint64_t offset = 0;
    bool located = false;
    bool revoked = false;
  };

  ArenaHeader& header() const { return *reinterpret_cast<ArenaHeader*>(header_.data()); }
  void free(std::byte* data);
  void announce_free(uint64_t offset) PLAIT_REQUIRES(mutex_);

  const Fd file_;
  const Mapping header_;
  const uint64_t cookie_;
  const ForkGuard fork_guard_;

  Mutex mutex_;
  uint64_t file_bytes_ PLAIT_GUARDED_BY(mutex_) = sizeof(ArenaHeader);
  // By descending address, so that lower_bound() finds the one that may hold a pointer.
  std::map<const std::byte*, Allocation, std::greater<>> allocations_ PLAIT_GUARDED_BY(mutex_);
  std::vector<std::weak_ptr<const Neighbour>> neighbours_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait
