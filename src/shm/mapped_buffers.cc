// A least-recently-used cache of mappings of one peer's shared buffers. It drops the buffers that
// the peer has freed, which the peer logs in the header of its arena's file. `mutex_` guards the
// cache; the header is read as atomics.

#include "shm/mapped_buffers.h"

#include <algorithm>

namespace plait {
namespace {

// Enough for the gradient buckets of a model of several billion parameters.
constexpr size_t kMappingsPerPeer = 512;
// A quarter of Linux's default vm.max_map_count.
constexpr size_t kMappingsPerProcess = 16384;

// The kernel's limit is the process's, so this count cannot belong to a context.
std::atomic<size_t> mapped_arenas{0};

size_t allowed_mappings() {
  return std::clamp<size_t>(kMappingsPerProcess / mapped_arenas.load(), 1, kMappingsPerPeer);
}

}  // namespace

MappedBuffers::MappedBuffers(const Fd& file) : file_(file) { ++mapped_arenas; }

MappedBuffers::~MappedBuffers() { --mapped_arenas; }

std::shared_ptr<Mapping> MappedBuffers::find(const SharedBuffer& buffer) {
  drop_freed();
  const ScopedLock lock(mutex_);
  const auto found = std::ranges::find(entries_, buffer.allocation, &Entry::allocation);
  if (found != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, found);
    return found->mapping;
  }
  if (header_mapping_.data() == nullptr) map_header();
  while (entries_.size() >= allowed_mappings()) entries_.pop_back();
  auto mapping = std::make_shared<Mapping>(file_, buffer.allocation_bytes, buffer.allocation);
  entries_.push_front({buffer.allocation, mapping});
  return mapping;
}

// The header is mapped only at first use. A peer of another protocol version may have none, and
// must still be told why it is refused.
void MappedBuffers::map_header() {
  header_mapping_ = Mapping(file_, sizeof(ArenaHeader));
  const auto* const header = reinterpret_cast<const ArenaHeader*>(header_mapping_.data());
  seen_count_ = header->freed_count.load();
  header_.store(header, std::memory_order_release);
}

void MappedBuffers::read_frees(const ArenaHeader& header) {
  const uint64_t first = seen_count_;
  const uint64_t end = header.freed_count.load();
  const size_t capacity = header.freed.size();
  for (uint64_t index = first; index < end && index - first < capacity; ++index) {
    const uint64_t freed = header.freed[index % capacity].load();
    std::erase_if(entries_, [&](const Entry& entry) { return entry.allocation == freed; });
  }
  // If the ring has wrapped, offsets may have been lost unread, so any buffer may have been freed.
  if (header.freed_count.load() - first >= capacity) entries_.clear();
  seen_count_ = end;
}

}  // namespace plait
