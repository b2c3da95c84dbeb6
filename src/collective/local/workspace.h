#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <optional>
#include <type_traits>
#include <vector>

#include "base/arithmetic.h"
#include "base/routine.h"
#include "collective/call.h"
#include "transport/window.h"

namespace plait {

// Shared memory on which the members of one host run collectives, in lock step.
//
// In each step a member fills its outbox, publishes it, waits until all have published, and reads
// the inboxes. A member has two boxes and alternates between them. By the time it comes back to
// one, all have published the step in between, and so are done with it: one flag a step is all
// the synchronisation there is. The flag's cache line also holds the call's fingerprint, so that
// every algorithm's first step is the agreement check, and a payload of up to 32 bytes.
class Board {
 public:
  static constexpr size_t kInlineBytes = 32;

  static size_t size_bytes(int size, size_t slot_bytes);

  // `memory` has size_bytes(), and is zero when the first member starts.
  Board(Window& window, std::byte* memory, Rank self, int size, size_t slot_bytes);

  Window& window() const { return window_; }
  Rank self() const { return self_; }
  int size() const { return size_; }
  size_t slot_bytes() const { return slot_bytes_; }

  // Sets what the following steps say of this member's call.
  void begin(const Fingerprint& fingerprint, const Extent& extent) {
    fingerprint_ = fingerprint;
    extent_ = extent;
  }

  // A small payload lies elsewhere than a large one, so writer and reader must pass one size.
  std::byte* outbox(size_t size_bytes) { return box(self_, step_ + 1, size_bytes); }
  std::byte* inbox(Rank member, size_t size_bytes) { return box(member, step_, size_bytes); }

  // `co_await board.step()`.
  auto step() {
    publish();
    return Until([this] { return all_published(); });
  }

  // These three follow a step.
  bool agreed() const;
  Fingerprint fingerprint(Rank member) const { return header(member, step_).fingerprint.load(); }
  Extent extent(Rank member) const { return header(member, step_).extent.load(); }

  // Says that this member's buffers, which peers may be reading, are no longer theirs to read.
  void abandon();
  // Follows a step: whether what was read of peers' buffers before it may be wrong.
  bool abandoned() const;

  // The members that have not published the current step.
  std::vector<Rank> missing() const;
  struct LastCall {
    Fingerprint fingerprint;
    Extent extent;
  };
  // Of a missing member. Nothing if it has made none. If the member has moved on meanwhile, the
  // result may mix two calls.
  std::optional<LastCall> last_call(Rank member) const;

 private:
  // A value in atomic words, since last_call() may read it while its owner writes.
  template <typename Value, typename Word>
  class Words {
   public:
    void store(const Value& value) {
      const auto words = std::bit_cast<std::array<Word, kCount>>(value);
#pragma GCC unroll 4
      for (size_t i = 0; i < kCount; ++i) words_[i].store(words[i], std::memory_order_relaxed);
    }
    Value load() const {
      std::array<Word, kCount> words;
      for (size_t i = 0; i < kCount; ++i) words[i] = words_[i].load(std::memory_order_relaxed);
      return std::bit_cast<Value>(words);
    }
    // Faster than comparing load()'s result, which has to be put together first.
    bool equals(const Value& value) const {
      static_assert(std::has_unique_object_representations_v<Value>);
      const auto words = std::bit_cast<std::array<Word, kCount>>(value);
#pragma GCC unroll 4
      for (size_t i = 0; i < kCount; ++i) {
        if (words_[i].load(std::memory_order_relaxed) != words[i]) return false;
      }
      return true;
    }

   private:
    static constexpr size_t kCount = sizeof(Value) / sizeof(Word);
    std::array<std::atomic<Word>, kCount> words_;
  };

  // Two cache lines, since processors fetch them in pairs.
  struct alignas(kApartBytes) Header {
    // Release: all_published() acquires it.
    std::atomic<uint32_t> step;
    Words<Fingerprint, uint32_t> fingerprint;
    Words<Extent, uint64_t> extent;
    std::array<std::byte, kInlineBytes> payload;
  };
  struct Seat {
    std::array<Header, 2> headers;
    alignas(kApartBytes) std::atomic<bool> abandoned;
  };

  static size_t seats_bytes(int size);
  Header& header(Rank member, uint32_t step) const { return seats_[member].headers[step % 2]; }
  std::byte* box(Rank member, uint32_t step, size_t size_bytes) const {
    if (size_bytes <= kInlineBytes) return header(member, step).payload.data();
    return slots_ + (2 * static_cast<size_t>(member) + step % 2) * slot_bytes_;
  }
  void publish();
  bool all_published() {
    for (; awaited_ < size_; ++awaited_) {
      if (header(awaited_, step_).step.load(std::memory_order_acquire) != step_) return false;
    }
    return true;
  }

  Window& window_;
  Seat* const seats_;
  std::byte* const slots_;
  const Rank self_;
  const int size_;
  const size_t slot_bytes_;

  uint32_t step_ = 0;  // The last one published. It may wrap around.
  Rank awaited_ = 0;
  Fingerprint fingerprint_;
  Extent extent_;
};

}  // namespace plait
