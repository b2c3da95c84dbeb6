#include "pool/fork_join.h"

#include <algorithm>
#include <new>
#include <utility>

namespace plait {
namespace {

constexpr uint64_t kMaxGrains = UINT32_MAX;

// A claim cannot be stolen, so it takes at most this fraction of what its seat has left.
constexpr uint64_t kClaimDivisor = 8;

// The loop whose body this thread is running.
thread_local ForkJoin* current_loop = nullptr;

uint64_t pack(uint64_t first, uint64_t end) { return first << 32 | end; }
uint64_t first_of(uint64_t grains) { return grains >> 32; }
uint64_t end_of(uint64_t grains) { return grains & kMaxGrains; }
uint64_t count_of(uint64_t grains) { return end_of(grains) - first_of(grains); }

size_t grain_count(const ForkJoin::Range& range) { return (range.count - 1) / range.grain + 1; }

}  // namespace

void TaskFailures::add(size_t index) noexcept {
  any_.store(true, std::memory_order_relaxed);
  const ScopedLock lock(mutex_);
  try {
    failures_.push_back({index, std::current_exception()});
  } catch (const std::bad_alloc&) {
    incomplete_ = true;
  }
}

void TaskFailures::raise_if_any() {
  if (!any_.load(std::memory_order_relaxed)) return;
  const ScopedLock lock(mutex_);
  if (incomplete_) throw std::bad_alloc();
  throw TaskError(std::move(failures_));
}

bool Mailbox::offer(Seat& seat) {
  uintptr_t expected = kOpen;
  if (!state_.compare_exchange_strong(expected, address_of(&seat))) return false;
  bell_.ring();
  return true;
}

void Mailbox::withdraw(Seat& seat) {
  uintptr_t expected = address_of(&seat);
  if (state_.load(std::memory_order_acquire) == expected) {
    state_.compare_exchange_strong(expected, kOpen);
  }
}

void Mailbox::serve(Bell& seat_left) {
  uintptr_t state = state_.load(std::memory_order_relaxed);
  if (state == kOpen) return;
  Seat* seat = reinterpret_cast<Seat*>(state);  // NOLINT(performance-no-int-to-ptr)
  __builtin_prefetch(seat, 1);
  if (!state_.compare_exchange_strong(state, state | kTaken)) return;
  seat->loop->work(*seat, [] {});
  open();  // From here on the loop may be gone.
  seat_left.ring();
}

ForkJoin::ForkJoin(Range range, size_t max_seats, Bell& seat_left)
    : range_(range), caller_(seat_left, false), outer_(current_loop), seat_left_(seat_left) {
  range_.grain = std::max<size_t>(range_.grain, 1);
  while (grain_count(range_) > kMaxGrains) range_.grain *= 2;
  const size_t grains = grain_count(range_);
  seat_count_ = std::min(max_seats, grains);
  seats_ = inline_seats_.data();
  hired_ = inline_hired_.data();
  if (seat_count_ > kInlineSeats) {
    heap_seats_ = std::vector<Seat>(seat_count_);
    heap_hired_.resize(seat_count_);
    seats_ = heap_seats_.data();
    hired_ = heap_hired_.data();
  }
  for (size_t i = 0; i < seat_count_; ++i) {
    seats_[i].grains.store(pack(grains * i / seat_count_, grains * (i + 1) / seat_count_),
                           std::memory_order_relaxed);
    seats_[i].loop = this;
  }
}

void ForkJoin::run(std::span<Mailbox* const> helpers, SpinPolicy policy) {
  recruit(helpers);
  work(seats_[0], [&] { recruit(helpers); });
  join(policy);
  failures_.raise_if_any();
}

template <typename Between>
void ForkJoin::work(Seat& seat, Between between) {
  ForkJoin* const previous = std::exchange(current_loop, this);
  do {
    // Claims start small, in case the first grains are the slow ones.
    uint64_t claim = 1;
    uint64_t grains = seat.grains.load(std::memory_order_relaxed);
    while (count_of(grains) > 0) {
      claim = std::clamp<uint64_t>(count_of(grains) / kClaimDivisor, 1, claim);
      const uint64_t first = first_of(grains);
      if (!seat.grains.compare_exchange_weak(grains, pack(first + claim, end_of(grains)))) continue;
      const bool last = count_of(grains) == claim;
      between();
      run_piece(first, first + claim);
      if (last) break;
      claim *= 2;
      grains = seat.grains.load(std::memory_order_relaxed);
    }
  } while (steal(seat));
  current_loop = previous;
}

void ForkJoin::recruit(std::span<Mailbox* const> helpers) {
  const auto hire = [this](Mailbox& mailbox) {
    if (mailbox.offer(seats_[filled_])) hired_[filled_++] = &mailbox;
  };
  for (size_t i = 0; i < helpers.size() && filled_ < seat_count_; ++i) hire(*helpers[i]);
  for (ForkJoin* loop = outer_; loop != nullptr && filled_ < seat_count_; loop = loop->outer_) {
    if (&loop->seat_left_ == &seat_left_) hire(loop->caller_);
  }
}

bool ForkJoin::steal(Seat& thief) {
  auto index = static_cast<size_t>(&thief - seats_);
  for (size_t tried = 1; tried < seat_count_; ++tried) {
    if (++index == seat_count_) index = 0;
    Seat& victim = seats_[index];
    uint64_t grains = victim.grains.load(std::memory_order_relaxed);
    while (count_of(grains) > 0) {
      const uint64_t middle = first_of(grains) + count_of(grains) / 2;
      if (victim.grains.compare_exchange_weak(grains, pack(first_of(grains), middle))) {
        thief.grains.store(pack(middle, end_of(grains)), std::memory_order_relaxed);
        return true;
      }
    }
  }
  return false;
}

void ForkJoin::run_piece(uint64_t first_grain, uint64_t end_grain) {
  const size_t begin = first_grain * range_.grain;
  const size_t last = (end_grain - 1) * range_.grain;
  try {
    range_.call(range_.body, begin, last + std::min(range_.grain, range_.count - last));
  } catch (...) {
    failures_.add(begin);
  }
}

void ForkJoin::join(SpinPolicy policy) {
  // A helper that has not woken up yet is not waited for.
  for (size_t i = 1; i < filled_; ++i) hired_[i]->withdraw(seats_[i]);
  caller_.open();
  for (size_t i = 1; i < filled_; ++i) {
    while (hired_[i]->occupies(seats_[i])) {
      wait_until(seat_left_, policy,
                 [&] { return !hired_[i]->occupies(seats_[i]) || caller_.has_offer(); });
      caller_.serve(seat_left_);
    }
  }
}

}  // namespace plait
