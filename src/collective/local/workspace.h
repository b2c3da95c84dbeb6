#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <optional>
#include <type_traits>
#include <vector>

#include "base/arithmetic.h"
#include "base/coroutine.h"
#include "collective/call.h"
#include "collective/local/arrival_tree.h"
#include "transport/window.h"

namespace plait {

// One member's view of the shared memory on which the members of one host run collectives, in lock
// step. Members are numbered within the host here.
//
// In each step a member fills its send buffer, publishes it, waits until all have published, and
// reads its peers' buffers. A member has two buffers and alternates between them. By the time it
// comes back to one, all members have published the step in between, and so have finished reading
// it. So one atomic step number for each buffer is all that guards the shared memory. That number's
// cache line also holds a payload of up to 32 bytes, and the call's fingerprint and extent (its
// kind and its sizes; see call.h). So every algorithm's first step also checks that all members
// have made the same call.
//
// Up to `fan_in` members poll each other's step numbers. More than that meet in an ArrivalTree, and
// read the numbers only to find out who is late.
//
// The object itself has no lock. Only the thread that runs the current call uses it.
class Workspace {
 public:
  static constexpr size_t kHeaderPayloadBytes = 32;

  struct Layout {
    int size;           // The number of members.
    size_t slot_bytes;  // The most that one can publish in a step.
    int fan_in;

    size_t size_bytes() const;
  };

  // Borrows `window` (the host's shared memory) and `memory`, which lies in it, has the layout's
  // size, and is zero when the first member starts.
  Workspace(Window& window, std::byte* memory, MemberIndex self, const Layout& layout);

  Window& window() const { return window_; }
  MemberIndex self() const { return self_; }
  int size() const { return size_; }
  size_t slot_bytes() const { return slot_bytes_; }

  // Sets the fingerprint and extent that the following steps publish.
  void begin(const Fingerprint& fingerprint, const Extent& extent) {
    fingerprint_ = fingerprint;
    extent_ = extent;
  }

  // The buffer that the next step publishes, and the one that `member` published in the last step.
  // A small payload lies in the header and a larger one in a slot, so the writer and its readers
  // must pass the same size. A peer's buffer is valid until this member's next step.
  std::byte* send_buffer(size_t size_bytes) { return buffer(self_, step_ + 1, size_bytes); }
  std::byte* peer_buffer(MemberIndex member, size_t size_bytes) {
    return buffer(member, step_, size_bytes);
  }

  // `co_await workspace.step()` publishes the send buffer, and waits until all members have.
  auto step() {
    publish();
    return Until([this] { return all_published(); });
  }

  // These three follow a step. The first says whether all members have made the same call, and none
  // of the calls has a Call::refusal.
  bool agreed() const;
  CallSummary summary() const;
  Extent extent(MemberIndex member) const { return header(member, step_).extent.load(); }

  // For a call that is cut short while peers may be reading the user's arrays: tells them, for
  // good, that those arrays may change.
  void abandon() { abandoned_.store(true); }
  // Follows a step: whether what was read of the peers' arrays before that step may be wrong.
  bool abandoned() const { return abandoned_.load(); }

  // The members that have not published the current step.
  std::vector<Rank> missing() const;
  struct LastCall {
    Fingerprint fingerprint;
    Extent extent;
  };
  // The latest call of a member that is missing(), or nothing if it has made none. If the member
  // has moved on meanwhile, the result may mix two calls.
  std::optional<LastCall> last_call(MemberIndex member) const;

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

  // What a member publishes in one step. It is padded to two cache lines, since processors fetch
  // lines in pairs.
  struct alignas(kFalseSharingBytes) StepHeader {
    // Stored last, with release order. all_published() acquires it.
    std::atomic<uint32_t> step;
    Words<Fingerprint, uint32_t> fingerprint;
    Words<Extent, uint64_t> extent;
    std::array<std::byte, kHeaderPayloadBytes> payload;
  };
  // The shared memory starts with one of these for each member. The flag of abandon() follows, then
  // the ArrivalTree, and then two slots for each member.
  using RankHeader = std::array<StepHeader, 2>;

  static size_t tree_offset(const Layout& layout);
  static size_t slots_offset(const Layout& layout);
  static size_t member_stride(const Layout& layout);
  CallSummary summary_of(MemberIndex member) const {
    return CallSummary::of(header(member, step_).fingerprint.load(), extent(member));
  }
  StepHeader& header(MemberIndex member, uint32_t step) const {
    return rank_headers_[member][step % 2];
  }
  std::byte* buffer(MemberIndex member, uint32_t step, size_t size_bytes) const {
    if (size_bytes <= kHeaderPayloadBytes) return header(member, step).payload.data();
    return slots_ + static_cast<size_t>(member) * member_stride_ + step % 2 * slot_bytes_;
  }
  void publish();
  bool all_published() {
    if (tree_) return tree_->is_open(step_);
    for (; awaited_ < size_; ++awaited_) {
      if (header(awaited_, step_).step.load(std::memory_order_acquire) != step_) return false;
    }
    return true;
  }

  Window& window_;
  RankHeader* const rank_headers_;
  std::atomic<bool>& abandoned_;
  std::optional<ArrivalTree> tree_;
  std::byte* const slots_;
  const size_t member_stride_;
  const MemberIndex self_;
  const int size_;
  const size_t slot_bytes_;

  uint32_t step_ = 0;        // The last one published. It may wrap around.
  MemberIndex awaited_ = 0;  // The members before this one have published step_.
  Fingerprint fingerprint_;
  Extent extent_;
};

}  // namespace plait
