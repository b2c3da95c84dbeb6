#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <utility>

#include "base/arithmetic.h"
#include "base/doorbell.h"
#include "base/fd.h"
#include "shm/mapping.h"

// The shared memory through which the other processes of a host get a process's attention. It holds
// only atomics, and needs no lock.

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

}  // namespace plait
