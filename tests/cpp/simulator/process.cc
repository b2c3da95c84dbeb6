#include "simulator/process.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"

namespace plait::sim {

std::byte* Memory::allocate(size_t size_bytes, bool shared) {
  std::vector<Page> pages(divide_up(std::max<size_t>(size_bytes, 1), kPageBytes));
  auto* const data = reinterpret_cast<std::byte*>(pages.data());
  allocations_.emplace(address_of(data), Allocation{std::move(pages), shared});
  return data;
}

SharedBuffer Memory::locate(const void* data, size_t size_bytes) const {
  const auto found = allocations_.lower_bound(address_of(data));
  if (found == allocations_.end()) return {};
  const auto& [start, allocation] = *found;
  const SharedBuffer buffer{start, allocation.pages.size() * kPageBytes, address_of(data) - start};
  const bool usable = allocation.shared && buffer.offset + size_bytes <= buffer.allocation_bytes;
  return usable ? buffer : SharedBuffer{};
}

std::byte* Memory::map(const SharedBuffer& buffer) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): all simulated processes have one address space.
  return reinterpret_cast<std::byte*>(buffer.allocation + buffer.offset);
}

void Memory::revoke(void* data, size_t size_bytes) {
  const uintptr_t start = address_of(data);
  for (uintptr_t page = round_up(start, kPageBytes); page + kPageBytes <= start + size_bytes;
       page += kPageBytes) {
    allocations_.lower_bound(page)->second.shared = false;
    revoked_pages_.insert(page);
    std::memset(static_cast<std::byte*>(data) + (page - start), 0, kPageBytes);
  }
}

bool Memory::revoked(const void* place) const {
  return revoked_pages_.contains(round_down(address_of(place), kPageBytes));
}

SimProcess::SimProcess(Timeline& timeline, int id, uint64_t host, Duration wake_delay)
    : timeline_(timeline),
      id_(id),
      host_(host),
      wake_delay_(wake_delay),
      loop_(timeline, doorbell_, [this] { wake(); }) {
  wake();
}

void SimProcess::wake() {
  if (ended_ || std::exchange(woken_, true)) return;
  Random& random = timeline_.random();
  timeline_.after(random.up_to(wake_delay_ * (random.one_in(16) ? 20 : 1)), [this] { run(); });
}

void SimProcess::run() {
  if (ended_) return;
  if (timeline_.now() < stalled_until_) return timeline_.at(stalled_until_, [this] { run(); });
  woken_ = false;
  const Time timer = loop_.serve();
  if (std::exchange(timer_, timer) != timer && timer != kNever) {
    timeline_.at(timer, [this, timer] {
      if (timer_ == timer) wake();
    });
  }
  if (after_serve_ && !ended_) after_serve_();
}

void SimProcess::stall(Duration duration) {
  timeline_.note(id_, "stalls for ns", {static_cast<uint64_t>(duration.count())});
  stalled_until_ = std::max(stalled_until_, timeline_.now()) + duration;
  stalled_in_all_ += duration;
}

}  // namespace plait::sim
