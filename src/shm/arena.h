#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <vector>

#include "base/fd.h"
#include "base/fork_guard.h"
#include "plait/mutex.h"
#include "shm/mapping.h"
#include "shm/shared_buffer.h"

namespace plait {

class LocalPeer;

// The start of an arena's file. Only the owning process writes it, and its peers read it.
struct ArenaHeader {
  // A random value, and the address of a copy in the owner's private memory. A peer reads that copy
  // to check that the pid which it knows for the owner is right.
  struct Cookie {
    uint64_t value;
    uint64_t address;
  };

  Cookie cookie;
  // How many buffers have been freed that peers may have mapped. Release: it publishes `freed`.
  std::atomic<uint64_t> freed_count;
  // A ring buffer: entry n modulo the size is the file offset of the nth of those buffers.
  std::array<std::atomic<uint64_t>, 509> freed;
};

// Allocates buffers that the other processes of this host can map, such as those of
// Context::empty(). All lie in one sparse memory file, which peers get when they connect, so
// neither allocating nor freeing needs a message. Offsets are never reused, so a peer's stale
// mapping holds no memory and cannot reach a later buffer. Safe on any thread: `mutex_` guards the
// allocations.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  // Make it with std::make_shared(): each allocation keeps the arena alive.
  Arena();

  // Page-aligned memory, freed with the last copy of the pointer.
  std::shared_ptr<void> allocate(size_t size_bytes);

  // Where those bytes lie in the file, for peers to map. Empty unless they are inside one
  // allocation that has not been revoked.
  SharedBuffer locate(const void* data, size_t size_bytes);
  // For a buffer that locate() has found: replaces the pages that lie wholly inside it with private
  // zeros, so that late writes of peers cannot reach them. If there is such a page, locate() finds
  // nothing in that allocation from then on.
  void revoke(void* data, size_t size_bytes);

  // Wakes `peer` whenever a located buffer is freed, so that the peer unmaps the buffer.
  void notify_of_frees(std::weak_ptr<const LocalPeer> peer);

  const Fd& file() const { return file_; }

 private:
  struct Allocation {
    Mapping mapping;
    uint64_t offset = 0;
    bool located = false;  // locate() has returned it, so peers may have mapped it.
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
  std::vector<std::weak_ptr<const LocalPeer>> peers_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait
