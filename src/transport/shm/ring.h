#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "base/arithmetic.h"
#include "base/wire.h"
#include "transport/transport.h"

namespace plait {

// A queue of messages from one process to one other, in shared memory that starts as zeros. The two
// processes synchronise through atomics alone. Within each process, callers of the RingWriter or
// RingReader hold the event loop's lock.
//
// A record starts on a cache line with a header that holds its size and also shows that it is
// complete. So a short message costs the reader one cache miss. The writer zeroes the following
// header before it publishes a record.
struct RingMemory {
  static constexpr size_t kCapacityBytes = 512 << 10;

  // How far the reader has got, in bytes since the start. Stored with release order; the writer
  // acquires it before it reuses the space.
  alignas(kFalseSharingBytes) std::atomic<uint64_t> read_position;
  // Set by a writer that has found the ring full, and wants to be woken when there is room.
  alignas(kFalseSharingBytes) std::atomic<bool> wants_room;
  // The writer has further messages in its private memory. Stored with release order, so a reader
  // that sees it cleared also sees those messages in the ring.
  std::atomic<bool> backlogged;
  alignas(kFalseSharingBytes) std::byte records[kCapacityBytes];
};

class RingWriter {
 public:
  explicit RingWriter(RingMemory* memory = nullptr) : memory_(memory) {}

  // Whether a message of this size fits now. A false result also asks for a wake-up: the reader's
  // next release() returns true.
  bool has_room(size_t size_bytes);
  // `size_bytes` is the message's total size, and has_room() must have returned true for it.
  void write(ByteSpans message, size_t size_bytes);
  void set_backlogged(bool on) { memory_->backlogged.store(on, std::memory_order_release); }

 private:
  RingMemory* memory_;
  uint64_t position_ = 0;
  uint64_t read_position_ = 0;  // A cached copy of the shared one.
};

class RingReader {
 public:
  explicit RingReader(RingMemory* memory = nullptr) : memory_(memory) {}

  // The next message, valid until release(). Throws if the ring is corrupt.
  std::optional<Bytes> next();
  // Frees all that next() has returned. Returns whether the writer must be woken.
  [[nodiscard]] bool release();
  bool is_backlogged() const { return memory_->backlogged.load(std::memory_order_acquire); }

 private:
  RingMemory* memory_;
  uint64_t position_ = 0;
};

}  // namespace plait
