// Runs one parallel_for() by work stealing. Each thread has a queue of grains (units of the index
// range). It claims pieces from the front of its own queue, then steals half of another. Queues and
// mailboxes, where idle threads are offered a queue, are single atomics; only TaskFailures has a
// mutex.

#include "pool/fork_join.h"

#include <algorithm>
#include <new>
#include <utility>

namespace plait {
namespace {

constexpr uint64_t kMaxGrains = UINT32_MAX;

// Claimed grains cannot be stolen, so one claim takes at most 1/8 of what its queue has left.
constexpr uint64_t kClaimDivisor = 8;

// The parallel_for() whose body this thread is running.
thread_local ForkJoin* current_fork_join = nullptr;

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

bool Mailbox::offer(GrainQueue& queue) {
  uintptr_t expected = kOpen;
  if (!state_.compare_exchange_strong(expected, address_of(&queue))) return false;
  wakeup_.notify();
  return true;
}

void Mailbox::withdraw(GrainQueue& queue) {
  uintptr_t expected = address_of(&queue);
  if (state_.load(std::memory_order_acquire) == expected) {
    state_.compare_exchange_strong(expected, kOpen);
  }
}

void Mailbox::serve(EventCount& helper_done) {
  uintptr_t state = state_.load(std::memory_order_relaxed);
  if (state == kOpen) return;
  auto* const queue = reinterpret_cast<GrainQueue*>(state);  // NOLINT(performance-no-int-to-ptr)
  __builtin_prefetch(queue, 1);
  if (!state_.compare_exchange_strong(state, state | kTaken)) return;
  queue->fork_join->work(*queue, [] {});
  open();  // From here on the ForkJoin may be destroyed.
  helper_done.notify();
}

ForkJoin::ForkJoin(Range range, size_t max_queues, EventCount& helper_done)
    : range_(range),
      caller_(helper_done, /*open=*/false),
      outer_(current_fork_join),
      helper_done_(helper_done) {
  range_.grain = std::max<size_t>(range_.grain, 1);
  while (grain_count(range_) > kMaxGrains) range_.grain *= 2;
  const size_t grains = grain_count(range_);
  queue_count_ = std::min(max_queues, grains);
  queues_ = inline_queues_.data();
  helpers_ = inline_helpers_.data();
  if (queue_count_ > kInlineQueues) {
    heap_queues_ = std::vector<GrainQueue>(queue_count_);
    heap_helpers_.resize(queue_count_);
    queues_ = heap_queues_.data();
    helpers_ = heap_helpers_.data();
  }
  for (size_t i = 0; i < queue_count_; ++i) {
    queues_[i].grains.store(pack(grains * i / queue_count_, grains * (i + 1) / queue_count_),
                            std::memory_order_relaxed);
    queues_[i].fork_join = this;
  }
}

void ForkJoin::run(std::span<Mailbox* const> helpers, SpinPolicy policy) {
  offer_queues(helpers);
  work(queues_[0], [&] { offer_queues(helpers); });
  join(policy);
  failures_.raise_if_any();
}

template <typename BeforePiece>
void ForkJoin::work(GrainQueue& queue, BeforePiece before_piece) {
  ForkJoin* const previous = std::exchange(current_fork_join, this);
  do {
    // Claims start small, in case the first grains are the slow ones.
    uint64_t claim = 1;
    uint64_t grains = queue.grains.load(std::memory_order_relaxed);
    while (count_of(grains) > 0) {
      claim = std::clamp<uint64_t>(count_of(grains) / kClaimDivisor, 1, claim);
      const uint64_t first = first_of(grains);
      const uint64_t rest = pack(first + claim, end_of(grains));
      if (!queue.grains.compare_exchange_weak(grains, rest)) continue;
      const bool last = count_of(grains) == claim;
      before_piece();
      run_piece(first, first + claim);
      if (last) break;
      claim *= 2;
      grains = queue.grains.load(std::memory_order_relaxed);
    }
  } while (steal(queue));
  current_fork_join = previous;
}

// Offers the unassigned queues to idle helpers, then to the waiting callers of enclosing calls on
// the same pool.
void ForkJoin::offer_queues(std::span<Mailbox* const> helpers) {
  const auto offer_to = [this](Mailbox& mailbox) {
    if (mailbox.offer(queues_[assigned_])) helpers_[assigned_++] = &mailbox;
  };
  for (size_t i = 0; i < helpers.size() && assigned_ < queue_count_; ++i) offer_to(*helpers[i]);
  for (auto* outer = outer_; outer != nullptr && assigned_ < queue_count_; outer = outer->outer_) {
    if (&outer->helper_done_ == &helper_done_) offer_to(outer->caller_);
  }
}

// Moves the back half of another queue into `thief`, which is empty. False if all are empty.
bool ForkJoin::steal(GrainQueue& thief) {
  auto index = static_cast<size_t>(&thief - queues_);
  for (size_t tried = 1; tried < queue_count_; ++tried) {
    if (++index == queue_count_) index = 0;
    GrainQueue& victim = queues_[index];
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
  for (size_t i = 1; i < assigned_; ++i) helpers_[i]->withdraw(queues_[i]);
  caller_.open();
  for (size_t i = 1; i < assigned_; ++i) {
    while (helpers_[i]->is_working_on(queues_[i])) {
      wait_until(helper_done_, policy,
                 [&] { return !helpers_[i]->is_working_on(queues_[i]) || caller_.has_offer(); });
      caller_.serve(helper_done_);
    }
  }
}

}  // namespace plait
