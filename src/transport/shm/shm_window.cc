#include "transport/shm/shm_window.h"

#include <utility>

#include "plait/error.h"

namespace plait {

ShmWindow::ShmWindow(Mapping mapping, std::shared_ptr<Arena> arena,
                     std::vector<std::shared_ptr<const Neighbour>> others)
    : mapping_(std::move(mapping)), arena_(std::move(arena)), others_(std::move(others)) {}

void ShmWindow::ring_others(Topics topics) {
  Bell::full_fence();
  for (const auto& other : others_) {
    if (other) other->ring_fenced(topics);
  }
}

SharedBuffer ShmWindow::locate(const void* data, size_t size_bytes) {
  return arena_->locate(data, size_bytes);
}

std::shared_ptr<std::byte> ShmWindow::map(size_t other, const SharedBuffer& buffer) {
  if (!others_[other]) throw Error("cannot map the buffer of a rank that has ended");
  const std::shared_ptr<Mapping> mapping = others_[other]->buffers().find(buffer);
  return {mapping, mapping->data() + buffer.offset};
}

bool ShmWindow::read(size_t other, uint64_t address, std::span<std::byte> to) {
  return others_[other] && others_[other]->read(address, to);
}

void ShmWindow::revoke(void* data, size_t size_bytes) { arena_->revoke(data, size_bytes); }

size_t ShmWindow::page_bytes() const { return plait::page_bytes(); }

}  // namespace plait
