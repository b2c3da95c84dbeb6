#include "pipeline/group_post.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace plait::pipeline {
namespace {

constexpr size_t kFragmentBytes = 68 << 10;  // A power of two fits beside its description.
constexpr int kFragmentsPerPoll = 4;
// Half of what a transport holds for a peer that does not read.
constexpr size_t kBulkBytes = 256 << 10;
constexpr size_t kMaxIdleBytes = 64 << 20;

using DescriptionSize = uint64_t;

// Drops the first `size_bytes` of the first run. Returns that run if nothing is left of it.
Buffer consume(std::deque<Buffer>& runs, size_t size_bytes) {
  Buffer& first = runs.front();
  if (size_bytes < first.size_bytes()) {
    first = first.slice(size_bytes, first.size_bytes() - size_bytes);
    return {};
  }
  Buffer spent = std::move(first);
  runs.pop_front();
  return spent;
}

}  // namespace

GroupPost::GroupPost(GroupCore& group, Deliver deliver)
    : group_(group),
      channel_(group.channel()),
      loop_(channel_.messenger().loop()),
      deliver_(std::move(deliver)),
      buffers_(kMaxIdleBytes),
      peers_(channel_.size()),
      lines_(channel_.size()) {
  for (Line& line : lines_) await_head(line, Line::Awaited::size, sizeof(DescriptionSize));
  const Loop::Access access(loop_);
  group_.set_tenant(this);
  on_trouble();  // There may have been some already.
}

GroupPost::~GroupPost() {
  const Loop::Access access(loop_);
  group_.set_tenant(nullptr);
  loop_.remove(*this);
}

void GroupPost::open_step() {
  if (channel_.size() == 1) return;
  for (Rank member = 0; member < channel_.size(); ++member) {
    peers_[member].heard_last = peers_[member].told_last = member == channel_.self();
  }
  has_waiting_ = true;
  loop_.locked([this] {
    in_step_ = true;
    ++steps_begun_;
    loop_.activate(*this);
  });
}

void GroupPost::close_step() noexcept {
  if (channel_.size() == 1) return;
  std::vector<std::deque<Buffer>> dropped;  // Their owners may run a user's code.
  loop_.locked_noexcept([&] {
    in_step_ = false;
    for (const Rank member : std::exchange(sending_, {})) {
      dropped.push_back(std::exchange(lines_[member].unsent, {}));
    }
    flushed_ = true;
  });
}

std::vector<Rank> GroupPost::unflushed_ranks() const {
  const Loop::Access access(loop_);
  return channel_.ranks_of(sending_);
}

Topics GroupPost::topics() const { return in_step_ ? kMessageTopic : 0; }

void GroupPost::note_size(const std::vector<Buffer>& arrays) {
  size_t size_bytes = 0;
  for (const Buffer& array : arrays) size_bytes += array.size_bytes();
  if (size_bytes > kBulkBytes) carries_bulk_.store(true, std::memory_order_relaxed);
}

void GroupPost::send(Rank peer, Packet packet) {
  Writer writer;
  writer.put(DescriptionSize{0});
  std::vector<Buffer> arrays = encode(packet, writer, buffers_);
  note_size(arrays);
  Buffer head = buffers_.copy(writer.bytes());
  *head.as<DescriptionSize>() = head.size_bytes() - sizeof(DescriptionSize);
  if (packet.is_last()) peers_[peer].told_last = true;

  loop_.locked([&] {
    std::deque<Buffer>& unsent = lines_[peer].unsent;
    if (unsent.empty()) sending_.push_back(peer);
    unsent.push_back(std::move(head));
    std::ranges::move(arrays, std::back_inserter(unsent));
    flushed_.store(false, std::memory_order_relaxed);
    poll();  // Before the turn reads anything.
  });
}

// Sends one message, of up to two runs. Returns whether there was room.
bool GroupPost::stream(Rank member) {
  std::deque<Buffer>& unsent = lines_[member].unsent;
  std::array<Bytes, 2> parts;
  size_t size_bytes = 0;
  for (size_t i = 0; i < std::min(parts.size(), unsent.size()); ++i) {
    parts[i] =
        unsent[i].bytes().first(std::min(unsent[i].size_bytes(), kFragmentBytes - size_bytes));
    size_bytes += parts[i].size();
  }
  if (!channel_.has_room(member, size_bytes)) return false;
  channel_.send(member, MessageKind::packet, Urgency::lazy, parts[0], parts[1]);
  for (const Bytes part : parts) {
    if (part.empty()) break;
    if (Buffer spent = consume(unsent, part.size()); spent.owner()) {
      loop_.defer([owner = std::move(spent)] {});
    }
  }
  return true;
}

bool GroupPost::poll() {
  loop_.assert_held();
  if (sending_.empty() || channel_.failure()) return false;
  bool progressed = false;
  std::erase_if(sending_, [&](Rank member) {
    const std::deque<Buffer>& unsent = lines_[member].unsent;
    for (int i = 0; i < kFragmentsPerPoll && !unsent.empty() && stream(member); ++i) {
      progressed = true;
    }
    return unsent.empty();
  });
  flushed_.store(sending_.empty(), std::memory_order_release);
  return progressed;
}

void GroupPost::await_head(Line& line, Line::Awaited awaited, size_t size_bytes) const {
  line.awaited = awaited;
  line.head = line.unfilled.emplace_back(buffers_.take(size_bytes));
}

void GroupPost::on_packet_bytes(Rank member, Bytes bytes) {
  loop_.assert_held();
  std::deque<Buffer>& unfilled = lines_[member].unfilled;
  try {
    while (!bytes.empty()) {
      const size_t size_bytes = std::min(bytes.size(), unfilled.front().size_bytes());
      std::memcpy(unfilled.front().bytes().data(), bytes.data(), size_bytes);
      bytes = bytes.subspan(size_bytes);
      consume(unfilled, size_bytes);
      while (unfilled.empty()) advance(member);
    }
  } catch (const std::exception& error) {
    channel_.fail(Failure::from(error));  // No bytes come after it.
  }
}

// All that was awaited has come.
void GroupPost::advance(Rank member) {
  Line& line = lines_[member];
  if (line.awaited == Line::Awaited::size) {
    const DescriptionSize size_bytes = *line.head.as<DescriptionSize>();
    Reader::require(size_bytes != 0 && size_bytes <= 2 * kMaxNoteBytes);
    await_head(line, Line::Awaited::description, size_bytes);
  } else if (line.awaited == Line::Awaited::description) {
    std::vector<Buffer> arrays = decode(line.head.bytes(), line.packet, buffers_);
    note_size(arrays);
    std::ranges::move(arrays, std::back_inserter(line.unfilled));
    line.awaited = Line::Awaited::arrays;
  } else {
    arrived_.put(
        [&](auto& packets) { packets.emplace_back(member, std::exchange(line.packet, {})); });
    await_head(line, Line::Awaited::size, sizeof(DescriptionSize));
  }
}

void GroupPost::on_trouble() { troubled_.store(true, std::memory_order_relaxed); }

void GroupPost::hand_out(Rank member) {
  Peer& peer = peers_[member];
  while (!peer.heard_last && !peer.waiting.empty()) {
    Packet packet = std::move(peer.waiting.front());
    peer.waiting.pop_front();
    peer.heard_last = packet.is_last();
    deliver_(member, std::move(packet));
  }
}

// A member that has ended the step may go.
bool GroupPost::needs(Rank member) const {
  return !peers_[member].heard_last || !peers_[member].told_last || !lines_[member].unsent.empty();
}

void GroupPost::deliver() {
  // Read first: a member's last packets come before the news that it has gone.
  std::vector<Rank> gone;
  bool failed = false;
  if (had_trouble_ || troubled_.load(std::memory_order_relaxed)) {
    const Loop::Access access(loop_);
    troubled_ = false;
    gone = channel_.gone();
    failed = channel_.failure().has_value();
    had_trouble_ = failed || !gone.empty();
  }
  if (std::exchange(has_waiting_, false)) {
    for (Rank member = 0; member < channel_.size(); ++member) hand_out(member);
  }
  arrived_.take([&](std::pair<Rank, Packet>& entry) {
    peers_[entry.first].waiting.push_back(std::move(entry.second));
    hand_out(entry.first);
  });
  if (!had_trouble_) return;

  loop_.locked([&] {
    if (std::ranges::any_of(gone, [&](Rank member) { return needs(member); })) {
      channel_.fail(channel_.blame("a step of " + channel_.title(), gone));
      failed = true;
    }
    for (Rank member = 0; failed && member < channel_.size(); ++member) {
      if (needs(member)) channel_.failure()->raise();
    }
  });
}

}  // namespace plait::pipeline
