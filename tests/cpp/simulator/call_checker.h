#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "simulator/job.h"

namespace plait::sim {

// One call, described for all its members. Each derives its own arrays and arguments from it.
struct CallPlan {
  enum class Sharing : uint8_t { none, all, some };
  enum class Mistake : uint8_t { none, refusal, operation, type, count, root, reduce_op };

  Operation operation = Operation::barrier;  // `send` stands for both ends.
  size_t count = 0;                          // Of the array, or of each part.
  DataType type = DataType::float32;         // uint8, int32, int64, bfloat16, float32 or float64.
  ReduceOp op = ReduceOp::sum;
  Rank root = 0;          // Of a send, the sender.
  uint64_t salt = 0;      // Chooses the values.
  bool uneven = false;    // Parts have 0 to `count` elements.
  bool in_place = false;  // For all_gather and reduce_scatter.
  bool inexact = false;   // The bits of the sum depend on its order.
  Sharing sharing = Sharing::none;
  std::string key = {};
  bool finds_source = false;  // For a keyed broadcast.

  Rank receiver = 0;
  int64_t tag = 0;
  bool any_source = false;

  // What `mistaken_member` gets wrong.
  Mistake mistake = Mistake::none;
  Rank mistaken_member = 0;

  std::string describe() const;
};

bool is_rooted(Operation operation);
bool is_reduction(Operation operation);

// One member's part in a planned call: it makes the arrays, submits the call and checks the result
// against a serial reference.
class CallChecker {
 public:
  // For a send, `receiving` says which of its two ends this is.
  CallChecker(SimRank& rank, GroupCore& group, const CallPlan& plan, bool receiving = false);

  const CallPlan& plan() const { return plan_; }
  const Completion& completion() const { return *completion_; }

  // Once the call has ended: says what is wrong with the arrays, if anything. Then overwrites the
  // inputs, as a user may.
  std::optional<std::string> check_result();
  // Hashes of the output, as check_result() found it and as it is now.
  uint64_t final_hash() const { return final_hash_; }
  uint64_t output_hash() const;

 private:
  struct Buffer {
    std::byte* data = nullptr;
    size_t count = 0;
  };

  void make_mistake();
  size_t part_count(Rank from, Rank to) const;
  double value(Rank from, Rank to, size_t index) const;
  double reduced(Rank to, size_t index) const;
  Buffer allocate(size_t count);
  void fill(std::byte* data, Rank to) const;
  void make_arrays();
  Call build() const;
  void submit(GroupCore& group);
  std::optional<std::string> compare(const std::byte* output) const;
  Bytes bytes(Buffer buffer) const { return {buffer.data, buffer.count * size_bytes(plan_.type)}; }
  Array array(Buffer buffer) const { return {buffer.data, buffer.count, plan_.type}; }

  SimRank& rank_;
  CallPlan plan_;
  const Rank self_;
  const int size_;
  const bool receiving_;
  bool refuses_ = false;
  size_t extra_count_ = 0;

  Buffer input_;
  Buffer output_;  // May overlap the input.
  std::vector<size_t> input_counts_;
  std::vector<size_t> output_counts_;
  uint64_t input_hash_ = 0;
  uint64_t untouched_hash_ = 0;
  uint64_t final_hash_ = 0;
  std::shared_ptr<Completion> completion_;
};

}  // namespace plait::sim
