#pragma once

#include <atomic>
#include <span>

#include "base/doorbell.h"
#include "base/fd.h"
#include "base/poller.h"
#include "transport/shm/mapped_buffers.h"
#include "transport/shm/mapping.h"

namespace plait {

// A Doorbell in memory that can be passed to other processes.
class SharedDoorbell {
 public:
  SharedDoorbell() : SharedDoorbell(create_memory_file("plait-doorbell", sizeof(Doorbell))) {}
  explicit SharedDoorbell(Fd file) : file_(std::move(file)), mapping_(file_, sizeof(Doorbell)) {}

  Doorbell& get() const { return *reinterpret_cast<Doorbell*>(mapping_.data()); }
  const Fd& file() const { return file_; }

  // Gives back the file. The doorbell stays where it is, for this process's threads alone.
  void make_private() {
    mapping_.make_private();
    file_ = {};
  }

 private:
  Fd file_;
  Mapping mapping_;
};

// What another process of this host has handed over. Safe on any thread.
class Neighbour {
 public:
  // `pid` is what the system reports for it in this process's namespace, or 0.
  Neighbour(Fd doorbell, Fd wake_fd, Fd arena, int pid);

  // Follows a Bell::full_fence().
  void ring_fenced(Topics topics) const {
    if (doorbell_.get().ring_fenced(topics)) Poller::signal(wake_fd_);
  }
  void ring(Topics topics) const {
    Bell::full_fence();
    ring_fenced(topics);
  }

  MappedBuffers& buffers() const { return buffers_; }

  // As Window::read(). Also false if the pid turns out to be another process's.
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
