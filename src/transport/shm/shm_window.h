#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "shm/arena.h"
#include "shm/local_peer.h"
#include "transport/window.h"

namespace plait {

// The Window that ShmTransport makes: a mapping of one memfd file, this process's arena (its
// shareable buffers), and a handle to each other process. The fields are constant, and Arena and
// LocalPeer are thread-safe, so any thread may use it without a lock.
class ShmWindow final : public Window {
 public:
  // An entry of `others` is null if that process is already lost.
  ShmWindow(Mapping mapping, std::shared_ptr<Arena> arena,
            std::vector<std::shared_ptr<const LocalPeer>> others)
      : mapping_(std::move(mapping)), arena_(std::move(arena)), others_(std::move(others)) {}

  std::byte* data() override { return mapping_.data(); }
  void notify_others(Topics topics) override {
    EventCount::full_fence();
    for (const auto& other : others_) {
      if (other) other->notify_fenced(topics);
    }
  }
  SharedBuffer locate(const void* data, size_t size_bytes) override {
    return arena_->locate(data, size_bytes);
  }
  std::shared_ptr<std::byte> map(size_t other, const SharedBuffer& buffer) override {
    if (!others_[other]) throw Error("cannot map the buffer of a rank that has ended");
    const std::shared_ptr<Mapping> mapping = others_[other]->buffers().find(buffer);
    return {mapping, mapping->data() + buffer.offset};
  }
  bool read(size_t other, uint64_t address, std::span<std::byte> to) override {
    return others_[other] && others_[other]->read(address, to);
  }
  void revoke(void* data, size_t size_bytes) override { arena_->revoke(data, size_bytes); }
  size_t page_bytes() const override { return plait::page_bytes(); }

 private:
  const Mapping mapping_;
  const std::shared_ptr<Arena> arena_;
  const std::vector<std::shared_ptr<const LocalPeer>> others_;
};

}  // namespace plait
