#include "collective/board.h"

#include "base/arithmetic.h"
#include "base/doorbell.h"

namespace plait {
namespace {

constexpr size_t kSlotAlignmentBytes = 4096;

}  // namespace

size_t Board::seats_bytes(int size) { return round_up(size * sizeof(Seat), kSlotAlignmentBytes); }

size_t Board::size_bytes(int size, size_t slot_bytes) {
  return seats_bytes(size) + round_up(2 * slot_bytes * size, kSlotAlignmentBytes);
}

Board::Board(Window& window, std::byte* memory, Rank self, int size, size_t slot_bytes)
    : window_(window),
      seats_(reinterpret_cast<Seat*>(memory)),
      slots_(memory + seats_bytes(size)),
      self_(self),
      size_(size),
      slot_bytes_(slot_bytes) {
  static_assert(offsetof(Header, payload) + kInlineBytes == kCacheLineBytes);
}

void Board::publish() {
  Header& own = header(self_, ++step_);
  own.fingerprint.store(fingerprint_);
  own.extent.store(extent_);
  own.step.store(step_, std::memory_order_release);
  awaited_ = 0;
  window_.ring_others(kBoardTopic);
}

bool Board::agreed() const {
  const bool counts_may_differ = has_parts(fingerprint_.operation);
  uint64_t balance = 0;
  for (Rank member = 0; member < size_; ++member) {
    if (!header(member, step_).fingerprint.equals(fingerprint_)) return false;
    const Extent theirs = extent(member);
    if (theirs.count != extent_.count && !counts_may_differ) return false;
    balance += theirs.balance;
  }
  return balance == 0 && fingerprint_.refused == 0;
}

void Board::abandon() { seats_[self_].abandoned.store(true); }

bool Board::abandoned() const {
  for (Rank member = 0; member < size_; ++member) {
    if (seats_[member].abandoned.load()) return true;
  }
  return false;
}

std::vector<Rank> Board::missing() const {
  std::vector<Rank> members;
  for (Rank member = 0; member < size_; ++member) {
    if (header(member, step_).step.load(std::memory_order_acquire) != step_) {
      members.push_back(member);
    }
  }
  return members;
}

std::optional<Board::LastCall> Board::last_call(Rank member) const {
  const Header& last = header(member, step_ - 1);
  if (last.step.load(std::memory_order_acquire) == 0) return std::nullopt;
  return LastCall{last.fingerprint.load(), last.extent.load()};
}

}  // namespace plait
