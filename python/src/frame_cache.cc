// A hash table that threads read without the GIL, and write with it. Between two calls of clear() a
// slot is written only once.

#include "frame_cache.h"

#include <vector>

namespace plait::python {

size_t FrameCache::first_slot(const Frame& frame) {
  const uint64_t key = reinterpret_cast<uintptr_t>(frame.code) + frame.offset;
  return key * 0x9e3779b97f4a7c15 >> (64 - kSlotBits);
}

// At least half of the slots are free, which ends the search.
std::optional<FrameInfo> FrameCache::find(const Frame& frame) const {
  const uint64_t generation = generation_.load();
  for (size_t index = first_slot(frame);; index = (index + 1) % kSlots) {
    const Slot& slot = slots_[index];
    const PyCodeObject* const code = slot.code.load();
    if (code == nullptr) return std::nullopt;
    if (code != frame.code || slot.offset.load() != frame.offset) continue;
    const FrameInfo info{slot.line.load(), slot.origin.load()};
    return generation_.load() == generation ? std::optional(info) : std::nullopt;
  }
}

void FrameCache::insert(const Frame& frame, FrameInfo info) {
  while (size_ >= kSlots / 2) clear();
  size_t index = first_slot(frame);
  while (slots_[index].code.load() != nullptr) index = (index + 1) % kSlots;
  Slot& slot = slots_[index];
  slot.offset = frame.offset;
  slot.line = info.line;
  slot.origin = info.origin;
  Py_INCREF(frame.code);
  slot.code = frame.code;
  ++size_;
}

void FrameCache::clear() {
  std::vector<PyCodeObject*> dropped;
  dropped.reserve(size_);
  for (Slot& slot : slots_) {
    if (PyCodeObject* const code = slot.code.exchange(nullptr)) dropped.push_back(code);
  }
  size_ = 0;
  ++generation_;
  // Last, since a weak reference's callback may use the cache, or let another thread run.
  for (PyCodeObject* const code : dropped) Py_DECREF(code);
}

}  // namespace plait::python
