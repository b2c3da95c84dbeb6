#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "plait/array.h"
#include "plait/types.h"

namespace plait {

// The values travel between ranks.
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

inline constexpr Rank kNoRoot = -1;

// Adjacent elements.
struct Region {
  std::byte* data = nullptr;
  size_t count = 0;
};

// What members compare before a collective touches any output.
struct Fingerprint {
  Operation operation = Operation::barrier;
  DataType type = DataType::uint8;
  ReduceOp reduce_op = ReduceOp::sum;
  uint8_t refused = 0;    // 1 never agrees with anything.
  uint32_t sequence = 0;  // The call's number, or a hash of its key.
  Rank root = kNoRoot;

  bool operator==(const Fingerprint&) const = default;
};

// What members compare of the sizes.
struct Extent {
  // Must be equal on all members; but for calls with parts it is the largest part sent.
  uint64_t count = 0;
  // Hashes of the parts sent, less those of the parts expected. Over all members it sums to zero.
  uint64_t balance = 0;

  bool operator==(const Extent&) const = default;
};

// What a part of `count` elements adds to Extent::balance.
uint64_t hash_part(size_t from, size_t to, size_t count);

// A call whose arguments have been checked and laid out as adjacent elements.
struct Call {
  // A strided array and the adjacent copy that stands in for it.
  struct StandIn {
    Array array;
    std::unique_ptr<std::byte[]> copy;
    bool read;
    bool written;
  };

  explicit Call(Operation call_operation) : operation(call_operation) {}

  Operation operation;
  DataType type = DataType::uint8;
  Reduction reduction;
  Rank root = kNoRoot;

  // Calls on one array have `data`. Calls with parts have what goes to and comes from each member.
  Region data;
  bool writes_data = false;
  std::vector<Region> sends;
  std::vector<Region> receives;

  std::vector<StandIn> stand_ins;
  std::vector<std::shared_ptr<void>> owners;
  std::string refusal;  // Why its arguments were refused, if they were.

  Fingerprint fingerprint(uint32_t sequence) const {
    return {operation, type, reduction.op, static_cast<uint8_t>(!refusal.empty()), sequence, root};
  }
  Extent extent(Rank self) const;
  // Of its input or its output, whichever is larger.
  size_t size_bytes() const;

  // When the call starts, and after it has succeeded.
  void pack_inputs() const;
  void unpack_outputs() const;

  // "all_reduce(float32[1024], sum)".
  std::string describe() const;
};

bool reduces(Operation operation);
bool has_parts(Operation operation);

// The same text for a call that is known only from a board.
std::string describe(const Fingerprint& fingerprint, uint64_t count);

// "float32[1024]".
std::string describe(DataType type, uint64_t count);

}  // namespace plait
