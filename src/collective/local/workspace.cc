// The layout of a workspace (the memory that one host's members share for collectives), and its
// steps. In a step each member publishes a buffer, with its call's fingerprint and extent (kind and
// sizes; see call.h), and waits for all the others. No lock guards that memory: a member stores its
// step number with release order, and its peers read what it has published only after acquiring
// that number.

#include "collective/local/workspace.h"

#include "base/arithmetic.h"
#include "base/doorbell.h"

namespace plait {
namespace {

constexpr size_t kSlotAlignmentBytes = 4096;

}  // namespace

size_t Workspace::headers_bytes(int size) {
  return round_up(size * sizeof(RankHeader), kSlotAlignmentBytes);
}

size_t Workspace::size_bytes(int size, size_t slot_bytes) {
  return headers_bytes(size) + round_up(2 * slot_bytes * size, kSlotAlignmentBytes);
}

Workspace::Workspace(Window& window, std::byte* memory, MemberIndex self, int size,
                     size_t slot_bytes)
    : window_(window),
      rank_headers_(reinterpret_cast<RankHeader*>(memory)),
      slots_(memory + headers_bytes(size)),
      self_(self),
      size_(size),
      slot_bytes_(slot_bytes) {
  static_assert(offsetof(StepHeader, payload) + kHeaderPayloadBytes == kCacheLineBytes);
}

void Workspace::publish() {
  StepHeader& own = header(self_, ++step_);
  own.fingerprint.store(fingerprint_);
  own.extent.store(extent_);
  own.step.store(step_, std::memory_order_release);
  awaited_ = 0;
  window_.notify_others(kWorkspaceTopic);
}

bool Workspace::agreed() const {
  const bool counts_may_differ = has_parts(fingerprint_.operation);
  uint64_t balance = 0;
  for (MemberIndex member = 0; member < size_; ++member) {
    if (!header(member, step_).fingerprint.equals(fingerprint_)) return false;
    const Extent theirs = extent(member);
    if (theirs.count != extent_.count && !counts_may_differ) return false;
    balance += theirs.balance;
  }
  return balance == 0 && fingerprint_.refused == 0;
}

void Workspace::abandon() { rank_headers_[self_].abandoned.store(true); }

bool Workspace::abandoned() const {
  for (MemberIndex member = 0; member < size_; ++member) {
    if (rank_headers_[member].abandoned.load()) return true;
  }
  return false;
}

std::vector<Rank> Workspace::missing() const {
  std::vector<Rank> members;
  for (MemberIndex member = 0; member < size_; ++member) {
    if (header(member, step_).step.load(std::memory_order_acquire) != step_) {
      members.push_back(member);
    }
  }
  return members;
}

std::optional<Workspace::LastCall> Workspace::last_call(MemberIndex member) const {
  const StepHeader& last = header(member, step_ - 1);
  if (last.step.load(std::memory_order_acquire) == 0) return std::nullopt;
  return LastCall{last.fingerprint.load(), last.extent.load()};
}

}  // namespace plait
