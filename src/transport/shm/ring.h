#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "base/arithmetic.h"
#include "base/wire.h"
#include "transport/transport.h"

namespace plait {

// Messages from one process to one other, in shared memory that starts as zeros.
//
// A record starts on a cache line with its size, which is also its flag: a short message costs the
// reader one cache miss. The writer zeroes the next record's size before it publishes one.
struct RingMemory {
  static constexpr size_t kCapacityBytes = 512 << 10;

  // Release: the writer acquires it before it reuses the space.
  alignas(kApartBytes) std::atomic<uint64_t> read_position;
  // Set by a writer that wants to hear when there is room.
  alignas(kApartBytes) std::atomic<bool> starved;
  // The writer has further messages in its own memory. Release: it follows what was written.
  std::atomic<bool> backlogged;
  alignas(kApartBytes) std::byte records[kCapacityBytes];
};

class RingWriter {
 public:
  explicit RingWriter(RingMemory* memory = nullptr) : memory_(memory) {}

  // After a no, the reader's release() says yes once.
  bool has_room(size_t size_bytes);
  // Needs has_room(size_bytes).
  void write(Pieces message, size_t size_bytes);
  void set_backlogged(bool on) { memory_->backlogged.store(on, std::memory_order_release); }

 private:
  RingMemory* memory_;
  uint64_t position_ = 0;
  uint64_t read_position_ = 0;  // As last seen.
};

class RingReader {
 public:
  explicit RingReader(RingMemory* memory = nullptr) : memory_(memory) {}

  // The next message, valid until release(). Throws if the ring is corrupt.
  std::optional<Bytes> next();
  // Frees all that next() has returned. Says whether the writer must be told.
  [[nodiscard]] bool release();
  bool is_backlogged() const { return memory_->backlogged.load(std::memory_order_acquire); }

 private:
  RingMemory* memory_;
  uint64_t position_ = 0;
};

}  // namespace plait
