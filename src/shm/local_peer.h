#pragma once

#include <array>
#include <atomic>
#include <span>

#include "base/arithmetic.h"
#include "base/doorbell.h"
#include "base/fd.h"
#include "base/poller.h"
#include "shm/mapped_buffers.h"
#include "shm/mapping.h"

namespace plait {

// Tells a process which of its peers have begun to send, so that it need not poll the others'
// rings. A peer's number is the one that the process has given it. Numbers may share a flag, and a
// flag stays set. It lies in shared memory, and all zeros is its initial state.
class SenderFlags {
 public:
  void set(uint32_t peer) {
    flags_[peer % flags_.size()].store(true);
    changed_.store(true);
  }
  bool is_set(uint32_t peer) const { return flags_[peer % flags_.size()].load(); }
  // Whether set() has been called since the last call of this.
  bool take_change() { return changed_.load() && changed_.exchange(false); }

 private:
  std::atomic<bool> changed_;
  std::array<std::atomic<bool>, 2048> flags_;
};

// A Doorbell, which wakes a rank's threads, and its SenderFlags, in a memory file that can be
// passed to other processes.
class SharedDoorbell {
 public:
  SharedDoorbell()
      : SharedDoorbell(create_memory_file("plait-doorbell", sizeof(Memory)),
                       /*has_sender_flags=*/true) {}
  // The file of a process before protocol version 4 ends after the Doorbell.
  SharedDoorbell(Fd file, bool has_sender_flags)
      : file_(std::move(file)),
        mapping_(file_, has_sender_flags ? sizeof(Memory) : sizeof(Doorbell)) {}

  static constexpr size_t file_bytes() { return sizeof(Memory); }

  Doorbell& get() const { return *reinterpret_cast<Doorbell*>(mapping_.data()); }
  SenderFlags& senders() const { return reinterpret_cast<Memory*>(mapping_.data())->senders; }
  const Fd& file() const { return file_; }

  // Closes the file. The doorbell is reset and stays at its address, for this process's threads
  // alone.
  void make_private() {
    mapping_.make_private();
    file_ = {};
  }

 private:
  struct Memory {
    Doorbell doorbell;
    alignas(kFalseSharingBytes) SenderFlags senders;
  };

  Fd file_;
  Mapping mapping_;
};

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
