// Lays out a case's buffers, fills them with known values, times one call and checks its result.

#include "case.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <new>
#include <random>
#include <stdexcept>
#include <string>

namespace plait::bench {
namespace {

constexpr size_t kPeriod = 1021;  // A prime, so that a misplaced chunk does not match.

// How many parts a rank's buffers hold.
struct Layout {
  size_t input_parts;
  size_t output_parts;
  size_t total_parts;  // What the case's size is divided into.
};

Layout layout_of(Op op, size_t ranks, bool is_root) {
  switch (op) {
    case Op::all_reduce:
    case Op::reduce:
    case Op::broadcast:
      return {1, 0, 1};
    case Op::all_gather:
      return {1, ranks, ranks};
    case Op::gather:
      return {1, is_root ? ranks : 0, ranks};
    case Op::scatter:
      return {is_root ? ranks : 0, 1, ranks};
    case Op::reduce_scatter:
      return {ranks, 1, ranks};
    case Op::all_to_all:
      return {ranks, ranks, ranks};
    case Op::send_recv:
      return {1, 1, 1};
    default:
      return {0, 0, 1};
  }
}

}  // namespace

Case::Case(Library& library, int rank, const CaseOptions& options)
    : library_(library), rank_(rank), element_bytes_(options.type == Type::float32 ? 4 : 2) {
  const Layout layout = layout_of(options.op, library.size(), rank == kRoot);
  const size_t count =
      std::max<size_t>(1, options.size_bytes / element_bytes_ / layout.total_parts);
  input_count_ = count * layout.input_parts;
  output_count_ = count * layout.output_parts;
  input_ = allocate(input_count_, options.shared);
  output_ = allocate(output_count_, options.shared);
  call_ = {options.op, options.type, options.keyed, input_.get(), output_.get(), count};
  own_pattern_ = pattern_of(rank);
}

// Mapped directly, so that what the allocator keeps does not count as a library's memory.
std::shared_ptr<void> Case::allocate(size_t count, bool shared) {
  const size_t size_bytes = count * element_bytes_;
  if (size_bytes == 0) return nullptr;
  std::shared_ptr<void> buffer;
  if (shared) {
    buffer = library_.allocate_shared(size_bytes);
  } else {
    void* data =
        mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
    buffer = {data, [size_bytes](void* start) { munmap(start, size_bytes); }};
  }
  std::memset(buffer.get(), 0xff, size_bytes);
  return buffer;
}

Case::Pattern Case::sum_of_ranks(int first, int last) const {
  const int values = std::clamp(256 / library_.size(), 2, 16);  // Keeps sums exact in bfloat16.
  std::vector<float> sums(kPeriod);
  for (int rank = first; rank <= last; ++rank) {
    std::minstd_rand random(rank + 1);
    for (float& sum : sums) sum += static_cast<float>(random() / 1024 % values);
  }
  Pattern pattern(2 * kPeriod * element_bytes_);
  for (size_t i = 0; i < 2 * kPeriod; ++i) {
    const uint32_t bits = std::bit_cast<uint32_t>(sums[i % kPeriod]) >> (32 - 8 * element_bytes_);
    std::memcpy(&pattern[i * element_bytes_], &bits, element_bytes_);
  }
  return pattern;
}

const std::byte* Case::window(const Pattern& pattern, size_t start) const {
  return &pattern[(start + call_number_) % kPeriod * element_bytes_];
}

void Case::rewrite_input() {
  ++call_number_;
  const std::byte* values = window(own_pattern_, 0);
  auto* input = static_cast<std::byte*>(call_.input);
  for (size_t i = 0; i < input_count_; i += kPeriod) {
    const size_t count = std::min(kPeriod, input_count_ - i);
    std::memcpy(input + i * element_bytes_, values, count * element_bytes_);
  }
}

// Changes with each call, so that every pair meets. A rank without a partner skips the call.
int Case::partner() const {
  const size_t choices = std::bit_ceil(static_cast<size_t>(std::max(library_.size(), 2))) - 1;
  return rank_ ^ static_cast<int>(1 + call_number_ % choices);
}

void Case::ping_pong() {
  const int peer = partner();
  if (peer >= library_.size()) return;
  if (rank_ < peer) library_.send(call_, peer);
  library_.receive(call_, peer);
  if (rank_ > peer) library_.send(call_, peer);
}

std::chrono::nanoseconds Case::time_call() {
  std::shared_ptr<void> subgroup;  // Closed after the clock has stopped.
  const auto start = std::chrono::steady_clock::now();
  if (call_.op == Op::barrier) {
    library_.barrier();
  } else if (call_.op == Op::send_recv) {
    ping_pong();
  } else if (call_.op == Op::subgroup) {
    subgroup = library_.form_subgroup();
  } else {
    library_.collective(call_);
  }
  const auto elapsed = std::chrono::steady_clock::now() - start;
  return call_.op == Op::send_recv ? elapsed / 2 : elapsed;
}

void Case::expect(const void* buffer, size_t part, const Pattern& pattern,
                  size_t source_part) const {
  const std::byte* values = window(pattern, source_part * call_.count);
  const auto* actual = static_cast<const std::byte*>(buffer) + part * call_.count * element_bytes_;
  for (size_t i = 0; i < call_.count; i += kPeriod) {
    const size_t count = std::min(kPeriod, call_.count - i);
    if (std::memcmp(actual + i * element_bytes_, values, count * element_bytes_) != 0) {
      throw std::runtime_error("wrong values near element " +
                               std::to_string(part * call_.count + i));
    }
  }
}

void Case::check() const {
  const int ranks = library_.size();
  const Pattern sum = sum_of_ranks(0, ranks - 1);
  switch (call_.op) {
    case Op::all_reduce:
      return expect(call_.input, 0, sum, 0);
    case Op::reduce:
      return expect(call_.input, 0, rank_ == kRoot ? sum : own_pattern_, 0);
    case Op::broadcast:
      return expect(call_.input, 0, pattern_of(kRoot), 0);
    case Op::scatter:
      return expect(call_.output, 0, pattern_of(kRoot), rank_);
    case Op::reduce_scatter:
      return expect(call_.output, 0, sum, rank_);
    case Op::send_recv:
      if (partner() < ranks) expect(call_.output, 0, pattern_of(partner()), 0);
      return;
    default:  // The output, if there is one, holds a part from each rank.
      for (int source = 0; source < ranks && call_.output; ++source) {
        expect(call_.output, source, pattern_of(source), call_.op == Op::all_to_all ? rank_ : 0);
      }
  }
}

}  // namespace plait::bench
