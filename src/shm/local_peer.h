#pragma once

#include <atomic>
#include <span>

#include "base/doorbell.h"
#include "base/fd.h"
#include "base/poller.h"
#include "shm/mapped_buffers.h"
#include "shm/shared_doorbell.h"

namespace plait {

// Another process of this host: the means to wake it, to map its shared buffers and to read its
// memory. Safe on any thread: the fields are constant or atomic, and MappedBuffers has its own
// lock.
class LocalPeer {
 public:
  // Takes the peer's doorbell, the eventfd of its event loop's thread, and its Arena's file.
  // `pid` is the peer's pid as the system reports it in this process's namespace, or 0 if unknown.
  LocalPeer(SharedDoorbell doorbell, Fd wake_fd, Fd arena, int pid);

  // Wakes the peer's threads that wait for `topics`, the kinds of event in doorbell.h. Call
  // EventCount::full_fence() first.
  void notify_fenced(Topics topics) const {
    if (doorbell_.get().notify_fenced(topics)) Poller::signal(wake_fd_);
  }
  void notify(Topics topics) const {
    EventCount::full_fence();
    notify_fenced(topics);
  }

  SenderFlags& senders() const { return doorbell_.senders(); }
  MappedBuffers& buffers() const { return buffers_; }

  // Fills `to` from any `address` in the peer's memory. False if the system forbids it, the bytes
  // are not mapped, the peer has ended, or the pid is unknown or another process's.
  bool read(uint64_t address, std::span<std::byte> to) const;

 private:
  bool pid_has_cookie() const;

  const SharedDoorbell doorbell_;
  const Fd wake_fd_;
  const Fd arena_;
  const int pid_;
  mutable std::atomic<bool> pid_proven_{false};
  mutable MappedBuffers buffers_{arena_};
};

}  // namespace plait
