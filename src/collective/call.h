#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/ids.h"
#include "plait/array.h"
#include "plait/types.h"

// The descriptor of a collective, send or receive, and the summary of it that members compare.
// These are plain values without a lock: a Call belongs to the thread that builds it, and then to
// whoever runs it.

namespace plait {

// The values travel between ranks. has_parts() relies on their order.
enum class Operation : uint8_t {
  barrier,
  all_reduce,
  reduce,
  broadcast,
  all_gather,
  gather,
  scatter,
  reduce_scatter,
  all_to_all,
  split,
  send,
  recv,
};
inline constexpr size_t kOperationCount = static_cast<size_t>(Operation::recv) + 1;

std::string_view name(Operation operation);

inline bool reduces(Operation operation) {
  return operation == Operation::all_reduce || operation == Operation::reduce ||
         operation == Operation::reduce_scatter;
}

// Whether a call has a part (a region of its own) for each member, in Call::sends and
// Call::receives.
inline bool has_parts(Operation operation) {
  return operation >= Operation::all_gather && operation <= Operation::split;
}

inline constexpr Rank kNoRoot = -1;

// Contiguous elements of the call's type.
struct Region {
  std::byte* data = nullptr;
  size_t count = 0;
};

// `parts` must not be empty.
inline size_t largest_count(const std::vector<Region>& parts) {
  return std::ranges::max(parts, {}, &Region::count).count;
}

// What members compare before a collective touches any output.
struct Fingerprint {
  Operation operation = Operation::barrier;
  DataType type = DataType::uint8;
  ReduceOp reduce_op = ReduceOp::sum;
  uint8_t refused : 4 = 0;      // 1 if it has a Call::refusal. Then no call agrees with it.
  uint8_t compression : 4 = 0;  // A Compression.
  uint32_t sequence = 0;        // The call's number, or a hash of its key.
  Rank root = kNoRoot;

  bool operator==(const Fingerprint&) const = default;
};

// What members compare of a call's sizes.
struct Extent {
  // For a call on one array, its count, which must be equal on all members. For a call with parts,
  // the largest part that this member sends, which may differ.
  uint64_t count = 0;
  // The sum of hash_part() over the parts that this member sends, minus that over the parts it
  // expects. It sums to zero over all members if every part has the size that its receiver expects.
  // Call::site_balance is added to it.
  uint64_t balance = 0;

  bool operator==(const Extent&) const = default;
};

// What a part of `count` elements, sent from member `from` to member `to`, adds to Extent::balance.
uint64_t hash_part(size_t from, size_t to, size_t count);

// What compression has lost in the earlier calls of a key.
struct Residual {
  // Only a host's leader has any, and then one for each element of the input.
  std::vector<float> values = {};
  // The last call had an infinity or a NaN. Training skips such a step, whose other values are
  // often huge, so they must not reach the next one.
  bool must_be_dropped = false;
};

// A call whose arguments have been checked and laid out as contiguous regions. See CallBuilder.
struct Call {
  // A strided array of the user's, and the contiguous copy that the algorithms use instead.
  struct PackedCopy {
    Array array;
    std::unique_ptr<std::byte[]> copy;
    bool read;
    bool written;
  };

  explicit Call(Operation call_operation) : operation(call_operation) {}

  Operation operation;
  DataType type = DataType::uint8;
  Reduction reduction;
  Compression compression = Compression::none;
  Residual* residual = nullptr;  // For a keyed call.
  Rank root = kNoRoot;

  // A call on one array has `data`. A call with parts has, by member, what goes to it and what
  // comes from it.
  Region data;
  bool writes_data = false;
  std::vector<Region> sends;
  std::vector<Region> receives;

  std::vector<PackedCopy> packed_copies;
  std::vector<std::shared_ptr<void>> owners;  // They keep the user's arrays alive.
  // If not empty, the call is "refused": this member cannot run it, for this reason, such as an
  // invalid argument. It is still submitted, so that the peers get an error instead of waiting.
  std::string refusal;
  // Zero unless this member compares call sites. It sums to zero over members with the same site.
  uint64_t site_balance = 0;

  Fingerprint fingerprint(uint32_t sequence) const {
    const auto refused = static_cast<uint8_t>(!refusal.empty());
    return {operation, type, reduction.op, refused, static_cast<uint8_t>(compression),
            sequence,  root};
  }
  Extent extent(MemberIndex self) const;
  // The extent without `site_balance`.
  Extent sizes(MemberIndex self) const;
  // The size of the call's input or of its output, whichever is larger.
  size_t size_bytes() const;

  // Fill the packed copies as the call starts, and copy them back once it has succeeded.
  void pack_inputs() const;
  void unpack_outputs() const;

  // "all_reduce(float32[1024], sum)".
  std::string describe() const;
};

// As Call::describe(), for another member's call, of which only this much is known.
std::string describe(const Fingerprint& fingerprint, uint64_t count);

// "float32[1024]".
std::string describe(DataType type, uint64_t count);

}  // namespace plait
