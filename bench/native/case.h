#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <vector>

#include "library.h"

namespace plait::bench {

struct CaseOptions {
  Op op;
  Type type;
  size_t size_bytes;  // Of the larger buffer: all ranks' parts together.
  bool shared;        // Buffers come from the library.
  bool keyed;
};

// One operation at one size, with its buffers and the values that they must hold.
class Case {
 public:
  Case(Library& library, int rank, const CaseOptions& options);

  size_t buffer_bytes() const { return (input_count_ + output_count_) * element_bytes_; }

  // Writes values that differ from the previous call's.
  void rewrite_input();
  // For send_recv, half of a round trip.
  std::chrono::nanoseconds time_call();
  // Throws if the last call's result is wrong.
  void check() const;

 private:
  // One period of small whole numbers, stored twice so that a period can start at any offset.
  using Pattern = std::vector<std::byte>;

  Pattern sum_of_ranks(int first, int last) const;
  Pattern pattern_of(int rank) const { return sum_of_ranks(rank, rank); }
  const std::byte* window(const Pattern& pattern, size_t start) const;
  void expect(const void* buffer, size_t part, const Pattern& pattern, size_t source_part) const;
  std::shared_ptr<void> allocate(size_t count, bool shared);
  int partner() const;
  void ping_pong();

  Library& library_;
  int rank_;
  size_t element_bytes_;
  size_t input_count_ = 0;
  size_t output_count_ = 0;
  size_t call_number_ = 0;
  Call call_;
  Pattern own_pattern_;
  std::shared_ptr<void> input_;
  std::shared_ptr<void> output_;
};

}  // namespace plait::bench
