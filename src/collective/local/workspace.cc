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

size_t Workspace::tree_offset(const Layout& layout) {
  return layout.size * sizeof(RankHeader) + kFalseSharingBytes;
}

size_t Workspace::slots_offset(const Layout& layout) {
  return round_up(tree_offset(layout) + ArrivalTree::size_bytes(layout.size, layout.fan_in),
                  kSlotAlignmentBytes);
}

// A reduction reads the same offset of every member's slot at once. If the slots were a multiple of
// 4 KiB apart, those lines would all compete for one set of the L1 cache. An odd number of lines
// between them spreads 64 members over all its sets.
size_t Workspace::member_stride(const Layout& layout) {
  return 2 * layout.slot_bytes + (layout.size > 2 ? 3 * kCacheLineBytes : 0);
}

size_t Workspace::Layout::size_bytes() const {
  return slots_offset(*this) + round_up(size * member_stride(*this), kSlotAlignmentBytes);
}

Workspace::Workspace(Window& window, std::byte* memory, MemberIndex self, const Layout& layout)
    : window_(window),
      rank_headers_(reinterpret_cast<RankHeader*>(memory)),
      abandoned_(*reinterpret_cast<std::atomic<bool>*>(rank_headers_ + layout.size)),
      slots_(memory + slots_offset(layout)),
      member_stride_(member_stride(layout)),
      self_(self),
      size_(layout.size),
      slot_bytes_(layout.slot_bytes) {
  static_assert(offsetof(StepHeader, payload) + kHeaderPayloadBytes == kCacheLineBytes);
  if (size_ > layout.fan_in)
    tree_.emplace(memory + tree_offset(layout), self, size_, layout.fan_in);
}

void Workspace::publish() {
  StepHeader& own = header(self_, ++step_);
  own.fingerprint.store(fingerprint_);
  own.extent.store(extent_);
  const bool ends_waits =
      !tree_ || tree_->arrive(step_, [this](MemberIndex member) { return summary_of(member); });
  // After the tree, so that a member that stops halfway up is missing().
  own.step.store(step_, std::memory_order_release);
  awaited_ = 0;
  if (ends_waits) window_.notify_others(kWorkspaceTopic);
}

CallSummary Workspace::summary() const {
  if (tree_) return tree_->summary();
  CallSummary total = summary_of(0);
  for (MemberIndex member = 1; member < size_; ++member) total.add(summary_of(member));
  return total;
}

// Without a tree this is summary().agreed() too, but faster.
bool Workspace::agreed() const {
  if (tree_) return tree_->summary().agreed();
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

std::vector<Rank> Workspace::missing() const {
  std::vector<Rank> members;
  if (tree_ && tree_->is_open(step_)) return members;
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
