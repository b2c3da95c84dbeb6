#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "base/arithmetic.h"
#include "base/wire.h"
#include "shm/mapping.h"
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

// One process's ends of the two rings between it and a peer. Their file has no pages until a ring
// is used, and is mapped only then.
class RingPair {
 public:
  // For the process that dials.
  static RingPair create();
  // For the other process. Throws Error if the file is too short.
  static RingPair accept(Fd file);

  // Open until drop_file() has been called and the rings are mapped.
  const Fd& file() const { return file_; }
  void drop_file();
  // Whether either process may have written anything.
  bool is_touched() const;

  // These two map the rings if need be. No caller can undo its work if that fails, so they throw
  // std::runtime_error rather than Error, which fails the event loop.
  RingWriter& writer() {
    if (mapping_.data() == nullptr) map();
    return writer_;
  }
  RingReader& reader() {
    if (mapping_.data() == nullptr) map();
    return reader_;
  }

 private:
  RingPair(Fd file, bool dialled) : file_(std::move(file)), dialled_(dialled) {}
  void map();

  Fd file_;
  bool dialled_;
  bool keeps_file_ = true;
  Mapping mapping_;
  RingWriter writer_;
  RingReader reader_;
};

}  // namespace plait
