#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

namespace plait::pipeline {

// A growable ring buffer. Unlike std::deque it reuses its slots, so it allocates only when it must
// hold more entries than ever before. It has no lock: one thread uses it at a time.
template <typename T>
class Fifo {
 public:
  size_t size() const { return tail_ - head_; }

  // Appends an entry for the caller to fill. It is not reset: it holds a default T, or whatever was
  // left in the slot after its last pop(). The reference is valid until the next push().
  T& push() {
    if (size() == capacity_) grow();
    return slots_[tail_++ & (capacity_ - 1)];
  }

  // Removes the first entry and returns it, without destroying it. The queue must not be empty,
  // which is not checked. The reference is valid until the next push().
  T& pop() { return slots_[head_++ & (capacity_ - 1)]; }

 private:
  // Rare, and kept out of line so that push() stays small where it is inlined.
  [[gnu::noinline]] void grow() {
    std::vector<T> larger(std::max<size_t>(1, 2 * capacity_));
    const size_t count = size();
    for (size_t i = 0; i < count; ++i) larger[i] = std::move(pop());
    slots_ = std::move(larger);
    capacity_ = slots_.size();
    head_ = 0;
    tail_ = count;
  }

  std::vector<T> slots_;
  size_t capacity_ = 0;  // A power of two, or 0 before the first push().
  // Positions that count up. An entry's slot is its position modulo the capacity.
  size_t head_ = 0;
  size_t tail_ = 0;
};

}  // namespace plait::pipeline
