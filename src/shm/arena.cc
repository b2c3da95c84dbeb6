// Allocates buffers in a memory file that the other processes of this host can map, and tells them
// through the file's header when one is freed. `mutex_` guards the allocations, the list of peers
// and writes to the header, which peers read as atomics.

#include "shm/arena.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/memory_limit.h"
#include "base/random.h"
#include "base/text.h"
#include "plait/error.h"
#include "shm/local_peer.h"

namespace plait {
namespace {

// Shared memory is charged only when touched, so an absurd size would end in the OOM killer.
void refuse_more_than_the_host_has(size_t size_bytes) {
  const uint64_t host_bytes = host_memory_bytes();
  if (size_bytes > host_bytes) {
    throw ArgumentError(
        str_format("empty: the shape needs {} bytes, but this host has {} bytes of memory",
                   size_bytes, host_bytes));
  }
}

}  // namespace

// The header stays mapped in a forked child, since the child may destroy the arena.
Arena::Arena()
    : file_(create_memory_file("plait-buffers", sizeof(ArenaHeader))),
      header_(file_, sizeof(ArenaHeader), /*offset=*/0, Mapping::InChildren::shared),
      cookie_(random_value<uint64_t>()) {
  header().cookie = {cookie_, address_of(&cookie_)};
}

std::shared_ptr<void> Arena::allocate(size_t size_bytes) {
  refuse_more_than_the_host_has(size_bytes);
  size_bytes = round_up(std::max<size_t>(size_bytes, 1), page_bytes());
  const bool huge = size_bytes >= kHugePageBytes;
  std::byte* data = nullptr;
  {
    const ScopedLock lock(mutex_);
    const uint64_t offset = round_up(file_bytes_, huge ? kHugePageBytes : page_bytes());
    grow_memory_file(file_, offset + size_bytes);
    file_bytes_ = offset + size_bytes;
    Mapping mapping(file_, size_bytes, offset, Mapping::InChildren::shared);
    data = mapping.data();
    allocations_.emplace(data, Allocation{std::move(mapping), offset});
  }
  if (huge) ::madvise(data, size_bytes, MADV_HUGEPAGE);
  return {data, [arena = shared_from_this()](std::byte* pointer) { arena->free(pointer); }};
}

void Arena::free(std::byte* data) {
  if (fork_guard_.in_child()) return;  // The memory is the parent's.
  ScopedLock lock(mutex_);
  const auto entry = allocations_.extract(data);
  if (entry.mapped().located) announce_free(entry.mapped().offset);
  lock.unlock();
  ::fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              static_cast<off_t>(entry.mapped().offset),
              static_cast<off_t>(entry.mapped().mapping.size_bytes()));
}

// Logs the offset in the header, and wakes the peers so that they unmap the buffer.
void Arena::announce_free(uint64_t offset) {
  ArenaHeader& log = header();
  log.freed[log.freed_count % log.freed.size()] = offset;
  ++log.freed_count;
  for (const auto& known : peers_) {
    if (const auto peer = known.lock()) peer->notify(kUrgentTopic);
  }
}

void Arena::notify_of_frees(std::weak_ptr<const LocalPeer> peer) {
  const ScopedLock lock(mutex_);
  std::erase_if(peers_, [](const auto& known) { return known.expired(); });
  peers_.push_back(std::move(peer));
}

SharedBuffer Arena::locate(const void* data, size_t size_bytes) {
  const ScopedLock lock(mutex_);
  const auto found = allocations_.lower_bound(static_cast<const std::byte*>(data));
  if (found == allocations_.end() || found->second.revoked) return {};
  Allocation& allocation = found->second;
  const uint64_t offset = address_of(data) - address_of(found->first);
  if (offset + size_bytes > allocation.mapping.size_bytes()) return {};
  allocation.located = true;
  return {allocation.offset, allocation.mapping.size_bytes(), offset};
}

void Arena::revoke(void* data, size_t size_bytes) {
  const size_t head = round_up(address_of(data), page_bytes()) - address_of(data);
  if (size_bytes < head + page_bytes()) return;
  const size_t length = round_down(size_bytes - head, page_bytes());
  const ScopedLock lock(mutex_);
  allocations_.lower_bound(static_cast<const std::byte*>(data))->second.revoked = true;
  // Private pages take their place. Peers keep the old ones, which nobody reads any more.
  if (::mmap(static_cast<std::byte*>(data) + head, length, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) == MAP_FAILED) {
    warn("cannot cut a failed call's buffer off from the peers, who may still write to it");
  }
}

}  // namespace plait
