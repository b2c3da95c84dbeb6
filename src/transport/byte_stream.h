#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <list>
#include <span>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/wire.h"

// Carries data that is too long for one message to one peer, as a stream of fragments.
//
// Two things hold a sender back. The transport may have no room, and the receiver may limit how
// many bytes the sender is ahead of the buffers that it has posted (the window). The user of a
// stream adds its own message header, and carries the receiver's grants back to the sender. A grant
// is the position in the stream up to which the sender may go.
//
// StreamSender and StreamReceiver borrow each buffer until it is all sent or full. A `Tag`, such as
// the buffer's owner, is kept with it and is not sent. Neither class has a lock: callers hold the
// event loop's lock.

namespace plait {

struct Fragmentation {
  size_t max_bytes = 64 << 10;  // A multiple of kCacheLineBytes.
  // Fragments per pump(). The loop reads in between, so two peers that send to each other both
  // keep their queues short.
  int burst = 4;
  // A buffer that fits in one fragment shares it with the start of the next buffer.
  bool coalesce = false;
};

template <typename Tag>
class StreamSender {
 public:
  explicit StreamSender(uint64_t window = UINT64_MAX) : granted_(window) {}

  // `data` must not be empty.
  void push(Bytes data, Tag tag = {}) {
    queue_.push_back({data, std::move(tag)});
    pushed_ += data.size();
  }
  // `position` is a result of the peer's StreamReceiver::grant().
  void on_grant(uint64_t position) { granted_ = std::max(granted_, position); }

  // Calls `send(tag, bytes, coalesced_bytes)` for each fragment, until it returns false for lack of
  // room, and `on_sent(tag)` after a buffer's last fragment. `coalesced_bytes` is the start of the
  // next buffer, or empty. Returns whether anything was sent.
  template <typename Send, typename OnSent>
  bool pump(const Fragmentation& rule, Send send, OnSent on_sent) {
    int fragments = 0;
    for (; fragments < rule.burst && !empty(); ++fragments) {
      const std::array<Bytes, 2> parts = next_fragment(rule);
      if (sent_ + parts[0].size() + parts[1].size() > granted_) break;
      if (!send(queue_.front().tag, parts[0], parts[1])) break;
      for (const Bytes part : parts) {
        if (part.empty()) break;
        sent_ += part.size();
        Entry& first = queue_.front();
        first.rest = first.rest.subspan(part.size());
        if (!first.rest.empty()) break;
        on_sent(first.tag);
        queue_.pop_front();
      }
    }
    return fragments > 0;
  }

  bool empty() const { return queue_.empty(); }
  // Positions in the stream, which count all bytes since its start.
  uint64_t pushed() const { return pushed_; }
  uint64_t sent() const { return sent_; }

 private:
  struct Entry {
    Bytes rest;
    Tag tag;
  };

  // Returns a part of the first buffer, and what is coalesced with it from the second. A long
  // buffer is cut evenly, since a short last fragment would cost as much as the others. Those cuts
  // fall on multiples of a cache line, and so never split an element.
  std::array<Bytes, 2> next_fragment(const Fragmentation& rule) const {
    const Bytes rest = queue_.front().rest;
    if (rest.size() > rule.max_bytes) {
      const size_t even = divide_up(rest.size(), divide_up(rest.size(), rule.max_bytes));
      return {rest.first(round_up(even, kCacheLineBytes))};
    }
    if (!rule.coalesce || queue_.size() == 1) return {rest};
    const Bytes next = std::next(queue_.begin())->rest;
    return {rest, next.first(std::min(next.size(), rule.max_bytes - rest.size()))};
  }

  std::list<Entry> queue_;
  uint64_t pushed_ = 0;
  uint64_t sent_ = 0;
  uint64_t granted_;
};

template <typename Tag>
class StreamReceiver {
 public:
  struct Entry {
    std::span<std::byte> rest;  // The part of a posted buffer that is still to be filled.
    Tag tag;
  };

  // `window` must equal the sender's. Without a window, a buffer must be posted before its
  // fragments arrive.
  explicit StreamReceiver(uint64_t window = 0) : window_(window), granted_(window) {}

  // The sender learns of it with the next grant. A window never shrinks.
  void widen(uint64_t window) { window_ = std::max(window_, window); }

  // `buffer` must not be empty.
  void post(std::span<std::byte> buffer, Tag tag = {}) {
    queue_.push_back({buffer, std::move(tag)});
    posted_ += buffer.size();
  }

  // Copies a fragment into the posted buffers, and calls `on_full(tag)` for each that is complete,
  // which may post more. Throws Error if the fragment goes beyond the posted buffers.
  template <typename OnFull>
  void receive(Bytes fragment, OnFull on_full) {
    while (!fragment.empty()) {
      Reader::require(!empty());
      const size_t size = std::min(fragment.size(), queue_.front().rest.size());
      std::memcpy(queue_.front().rest.data(), fragment.data(), size);
      fragment = fragment.subspan(size);
      advance(size, on_full);
    }
  }

  // For a stream with a window. `store(entry, fragment)` puts the whole fragment at the start of
  // the first posted buffer, or returns false if it cannot yet. Such a fragment, and one that has
  // no buffer, is copied and kept for store_kept(). Throws Error if the sender exceeds its grant.
  template <typename Store>
  void receive_or_keep(Bytes fragment, Store store) {
    received_ += fragment.size();
    Reader::require(!fragment.empty() && received_ <= granted_);
    if (!kept_.empty() || !try_store(fragment, store)) {
      kept_.emplace_back(fragment.begin(), fragment.end());
    }
  }
  template <typename Store>
  void store_kept(Store store) {
    while (!kept_.empty() && try_store(kept_.front(), store)) kept_.pop_front();
  }

  // The position up to which the sender may go. The caller sends it.
  uint64_t grant() { return granted_ = posted_ + window_; }
  // Whether a grant is worth a message of its own.
  bool grant_is_due() const { return granted_ < posted_ + window_ / 2; }

  bool empty() const { return queue_.empty(); }
  const std::list<Entry>& posted() const { return queue_; }

 private:
  template <typename Store>
  bool try_store(Bytes fragment, Store& store) {
    if (empty()) return false;
    Reader::require(fragment.size() <= queue_.front().rest.size());
    if (!store(queue_.front(), fragment)) return false;
    advance(fragment.size(), [](Tag&) {});
    return true;
  }

  template <typename OnFull>
  void advance(size_t size, OnFull&& on_full) {
    Entry& first = queue_.front();
    first.rest = first.rest.subspan(size);
    if (!first.rest.empty()) return;
    Tag tag = std::move(first.tag);
    queue_.pop_front();
    on_full(tag);
  }

  std::list<Entry> queue_;
  std::list<std::vector<std::byte>> kept_;
  uint64_t window_;
  uint64_t granted_;
  uint64_t posted_ = 0;
  uint64_t received_ = 0;
};

}  // namespace plait
