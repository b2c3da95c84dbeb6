#pragma once

#include <atomic>
#include <list>
#include <memory>

#include "plait/mutex.h"
#include "shm/arena.h"
#include "shm/mapping.h"
#include "shm/shared_buffer.h"

namespace plait {

// A least-recently-used cache of this process's mappings of one peer's shared buffers (its Arena).
// All groups share it. It keeps at most 512 mappings, and fewer if an equal share of the 16,384
// for all of this process's caches is less. Safe on any thread: `mutex_` guards the entries.
class MappedBuffers {
 public:
  // Borrows the arena's `file`.
  explicit MappedBuffers(const Fd& file);
  MappedBuffers(const MappedBuffers&) = delete;
  MappedBuffers& operator=(const MappedBuffers&) = delete;
  ~MappedBuffers();

  // The allocation that holds `buffer`, mapped for as long as the result is held. Throws if it does
  // not lie in the file.
  std::shared_ptr<Mapping> find(const SharedBuffer& buffer);

  // Drops the buffers that the peer has freed. Takes no lock if there are none.
  void drop_freed() {
    const ArenaHeader* const header = header_.load(std::memory_order_acquire);
    if (header == nullptr || header->freed_count.load(std::memory_order_relaxed) ==
                                 seen_count_.load(std::memory_order_relaxed)) {
      return;
    }
    const ScopedLock lock(mutex_);
    read_frees(*header);
  }

 private:
  struct Entry {
    uint64_t allocation;  // Its offset in the file.
    std::shared_ptr<Mapping> mapping;
  };

  void map_header() PLAIT_REQUIRES(mutex_);
  void read_frees(const ArenaHeader& header) PLAIT_REQUIRES(mutex_);

  const Fd& file_;
  // These two are stored under the lock.
  std::atomic<const ArenaHeader*> header_{nullptr};  // Null until the first find().
  std::atomic<uint64_t> seen_count_{0};              // The header's `freed_count`, as last read.

  Mutex mutex_;
  Mapping header_mapping_ PLAIT_GUARDED_BY(mutex_);
  std::list<Entry> entries_ PLAIT_GUARDED_BY(mutex_);  // Most recently used first.
};

}  // namespace plait
