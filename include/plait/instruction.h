#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <initializer_list>
#include <memory>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "plait/array.h"
#include "plait/export.h"
#include "plait/inline_function.h"

namespace plait {

namespace detail {
class Scheduler;
struct Node;
struct StreamState;
}  // namespace detail

// A queue of instructions, from Engine::make_stream(). Copies are cheap and name the same stream,
// which is released when no handle or instruction is left. Handles may outlive the engine.
class PLAIT_API Stream {
 public:
  // No stream. Its methods throw ArgumentError.
  Stream() = default;

  explicit operator bool() const { return state_ != nullptr; }
  const std::string& name() const;

  // Whether nothing is queued or running, and no thread has entered.
  bool idle() const;

  // Reserves an idle, ordered stream for work on the calling thread, with one atomic operation.
  // Instructions that are submitted to it meanwhile wait for leave(). Engine::wait() does not wait
  // for the thread that has entered.
  bool try_enter() const;
  // Gives the stream back after a try_enter() that returned true, and starts what was queued.
  void leave() const;

 private:
  friend class detail::Scheduler;

  detail::StreamState& state() const;

  std::shared_ptr<detail::StreamState> state_;
};

// Ends a `.start` instruction. Any copy may be called, from any thread, also after the engine is
// gone. Only the first call counts. The call may invoke the `.start` bodies that it makes ready.
class PLAIT_API Done {
 public:
  // Ends nothing.
  Done() = default;

  // The instruction has failed if there is an `error`.
  void operator()(std::exception_ptr error = nullptr) const;

 private:
  friend class detail::Scheduler;

  std::shared_ptr<detail::Scheduler> scheduler_;
  detail::Node* node_ = nullptr;
  uint64_t serial_ = 0;
  bool skipped_ = false;
};

// Bytes that an instruction touches. Only the addresses matter: the engine neither reads the
// memory nor keeps it alive.
struct PLAIT_API MemoryRange {
  MemoryRange() = default;
  MemoryRange(const void* data, size_t size_bytes)
      : begin(reinterpret_cast<uintptr_t>(data)), end(begin + size_bytes) {}

  // NOLINTBEGIN(google-explicit-constructor): callers write `.reads = {array, vector, &scalar}`.
  // One object.
  template <typename T>
  MemoryRange(const T* object) : MemoryRange(object, sizeof(T)) {}
  // The elements of a vector, a span or a C array.
  template <std::ranges::contiguous_range Range>
  MemoryRange(const Range& values)
      : MemoryRange(std::ranges::data(values),
                    std::ranges::size(values) * sizeof(std::ranges::range_value_t<Range>)) {}
  // From an array's lowest element to its highest, with any gaps.
  MemoryRange(const Array& array);
  // NOLINTEND(google-explicit-constructor)

  uintptr_t begin;
  uintptr_t end;
};

// A list of ranges that allocates only beyond four.
class MemoryRanges {
 public:
  MemoryRanges() {}  // NOLINT(modernize-use-equals-default): `{}` must not zero the storage.
  MemoryRanges(std::initializer_list<MemoryRange> ranges) {
    for (const MemoryRange& range : ranges) push_back(range);
  }

  void push_back(MemoryRange range) {
    if (few_count_ < few_.size()) {
      few_[few_count_++] = range;
      return;
    }
    if (many_.empty()) many_.assign(few_.begin(), few_.end());
    many_.push_back(range);
  }
  std::span<const MemoryRange> view() const {
    return many_.empty() ? std::span(few_.data(), few_count_) : std::span(many_);
  }

 private:
  size_t few_count_ = 0;
  std::array<MemoryRange, 4> few_;
  std::vector<MemoryRange> many_;
};

// A copy of the first 63 bytes of a text, held without allocating.
class Label {
 public:
  Label() = default;
  template <std::convertible_to<std::string_view> Text>
  // NOLINTNEXTLINE(google-explicit-constructor): callers pass any kind of string.
  Label(const Text& text) {
    const std::string_view whole = text;
    size_t size = std::min(whole.size(), text_.size());
    // Never cut inside a UTF-8 character.
    while (size > 0 && size < whole.size() && (whole[size] & 0xC0) == 0x80) --size;
    size_ = static_cast<uint8_t>(whole.copy(text_.data(), size));
  }

  std::string_view view() const { return {text_.data(), size_}; }

 private:
  std::array<char, 63> text_{};
  uint8_t size_ = 0;
};

// Work for an Engine, with exactly one body: `run` or `start`. A body is destroyed as soon as it
// returns, and fails its instruction by throwing.
struct Instruction {
  // For errors and stall reports.
  Label name{};
  // If there is none, the engine's own concurrent stream.
  Stream stream{};
  // A read waits for earlier writes that overlap it, and a write for all earlier accesses, on any
  // stream. What is written may also be read.
  MemoryRanges reads{};
  MemoryRanges writes{};

  // Runs on an engine thread, and may block.
  InlineFunction<> run{};
  // Must not block. It is invoked, outside the engine's locks, on whichever thread makes the
  // instruction ready; if that thread is in another `start`, then after that one returns.
  InlineFunction<Done> start{};
  // Optional. Called in place of the body if a failure or a shutdown keeps that from running.
  // Must not block.
  InlineFunction<> skipped{};

  // Submit even above the stream's high water mark.
  bool unthrottled = false;
};

}  // namespace plait
