#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

#include "code_origin.h"
#include "frames.h"

namespace plait::python {

// What is known of one instruction.
struct FrameInfo {
  int line = 0;
  CodeOrigin origin = CodeOrigin::framework;
};

// Remembers the instructions that have been seen in frames, by code object and offset. It holds a
// reference to each code object, so that its address is not used again. When full it starts afresh.
//
// It is a hash table with open addressing. Writers hold the GIL. Readers take no lock, which also
// means that fork() cannot catch one locked.
class FrameCache {
 public:
  std::optional<FrameInfo> find(const Frame& frame) const;
  // Needs the GIL, and may run Python code.
  void insert(const Frame& frame, FrameInfo info);

 private:
  static constexpr int kSlotBits = 13;
  static constexpr size_t kSlots = size_t{1} << kSlotBits;

  struct Slot {
    std::atomic<PyCodeObject*> code{nullptr};  // Stored last. Null in a free slot.
    std::atomic<int> offset{0};
    std::atomic<int> line{0};
    std::atomic<CodeOrigin> origin{};
  };

  static size_t first_slot(const Frame& frame);
  void clear();

  std::array<Slot, kSlots> slots_;
  // Rises before any slot is used again, so a reader notices if it may have mixed two entries.
  std::atomic<uint64_t> generation_{0};
  size_t size_ = 0;
};

}  // namespace plait::python
