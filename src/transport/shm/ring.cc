// The two ends of a ring buffer of messages in shared memory, with one writing and one reading
// process. They share no lock: a record's header publishes it, and `read_position` frees it.
// Positions count all bytes since the start, and wrap only when they become addresses.

#include "transport/shm/ring.h"

#include <cstring>
#include <stdexcept>

#include "base/arithmetic.h"
#include "base/failure.h"
#include "base/wait.h"

namespace plait {
namespace {

constexpr size_t kCapacity = RingMemory::kCapacityBytes;
constexpr size_t kPairBytes = 2 * sizeof(RingMemory);
constexpr size_t kRecordHeaderBytes = sizeof(uint64_t);
// A header is 0 (no record yet), kWrap (continue at the ring's start), or the message's size plus
// 1.
constexpr uint64_t kWrap = ~uint64_t{0};

static_assert(2 * (kMaxMessageBytes + 2 * kCacheLineBytes) <= kCapacity);

size_t record_bytes(size_t size_bytes) {
  return round_up(kRecordHeaderBytes + size_bytes, kCacheLineBytes);
}

std::byte* record_at(RingMemory* memory, uint64_t position) {
  return memory->records + position % kCapacity;
}

std::atomic_ref<uint64_t> header_at(RingMemory* memory, uint64_t position) {
  return std::atomic_ref(*reinterpret_cast<uint64_t*>(record_at(memory, position)));
}

// A record never wraps around: one that does not fit before the end goes to the ring's start.
uint64_t start_of_record(uint64_t position, size_t size_bytes) {
  const bool fits = position % kCapacity + record_bytes(size_bytes) <= kCapacity;
  return fits ? position : round_up(position, kCapacity);
}

}  // namespace

bool RingWriter::has_room(size_t size_bytes) {
  // The extra cache line is for the following header, which write() zeroes.
  const uint64_t end =
      start_of_record(position_, size_bytes) + record_bytes(size_bytes) + kCacheLineBytes;
  const auto refresh = [&] {
    read_position_ = memory_->read_position.load(std::memory_order_acquire);
    return end - read_position_ <= kCapacity;
  };
  if (end - read_position_ <= kCapacity || refresh()) return true;
  if (memory_->wants_room.load(std::memory_order_relaxed)) return false;
  // Pairs with the fence in release(): either the reader sees the flag, or this sees its position.
  memory_->wants_room.store(true, std::memory_order_relaxed);
  EventCount::full_fence();
  return refresh();
}

void RingWriter::write(ByteSpans message, size_t size_bytes) {
  const uint64_t start = start_of_record(position_, size_bytes);
  const uint64_t end = start + record_bytes(size_bytes);
  header_at(memory_, end).store(0, std::memory_order_relaxed);
  std::byte* to = record_at(memory_, start) + kRecordHeaderBytes;
  for (const Bytes part : message) {
    if (!part.empty()) std::memcpy(to, part.data(), part.size());
    to += part.size();
  }
  // Release: next() acquires the header.
  header_at(memory_, start).store(size_bytes + 1, std::memory_order_release);
  if (start != position_) header_at(memory_, position_).store(kWrap, std::memory_order_release);
  position_ = end;
}

std::optional<Bytes> RingReader::next() {
  uint64_t header = header_at(memory_, position_).load(std::memory_order_acquire);
  if (header == kWrap) {
    position_ = round_up(position_, kCapacity);
    header = header_at(memory_, position_).load(std::memory_order_acquire);
  }
  if (header == 0) return std::nullopt;
  const uint64_t size_bytes = header - 1;
  Reader::require(size_bytes <= kMaxMessageBytes &&
                  start_of_record(position_, size_bytes) == position_);
  const Bytes message(record_at(memory_, position_) + kRecordHeaderBytes, size_bytes);
  position_ += record_bytes(size_bytes);
  return message;
}

bool RingReader::release() {
  memory_->read_position.store(position_, std::memory_order_release);
  EventCount::full_fence();
  return memory_->wants_room.load(std::memory_order_relaxed) && memory_->wants_room.exchange(false);
}

RingPair RingPair::create() {
  return {create_memory_file("plait-rings", kPairBytes), /*dialled=*/true};
}

RingPair RingPair::accept(Fd file) {
  Reader::require(std::cmp_greater_equal(memory_file_status(file).st_size, kPairBytes));
  return {std::move(file), /*dialled=*/false};
}

void RingPair::drop_file() {
  keeps_file_ = false;
  if (mapping_.data() != nullptr) file_ = {};
}

bool RingPair::is_touched() const {
  return mapping_.data() != nullptr || memory_file_status(file_).st_blocks != 0;
}

void RingPair::map() {
  try {
    mapping_ = Mapping(file_, kPairBytes);
  } catch (const Error& error) {
    throw std::runtime_error(Failure::from(error).text);
  }
  auto* const memory = reinterpret_cast<RingMemory*>(mapping_.data());
  writer_ = RingWriter(memory + (dialled_ ? 0 : 1));
  reader_ = RingReader(memory + (dialled_ ? 1 : 0));
  if (!keeps_file_) file_ = {};
}

}  // namespace plait
