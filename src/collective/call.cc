// Computes the sizes of a Call (the descriptor of a collective, send or receive), packs its strided
// arrays, and words it for errors and traces. It has no state.

#include "collective/call.h"

#include <algorithm>
#include <array>

#include "base/hash.h"
#include "base/text.h"
#include "kernels/strided.h"

namespace plait {
namespace {

size_t total_count(const std::vector<Region>& parts) {
  size_t count = 0;
  for (const Region& part : parts) count += part.count;
  return count;
}

std::string describe_with(const Fingerprint& call, std::string arguments) {
  if (call.operation == Operation::barrier || call.operation == Operation::split) {
    return str_format("{}()", name(call.operation));
  }
  if (reduces(call.operation)) arguments += str_format(", {}", name(call.reduce_op));
  if (call.compression != 0) {
    arguments += str_format(", compress {}", name(static_cast<Compression>(call.compression)));
  }
  if (call.root != kNoRoot) arguments += str_format(", root {}", call.root);
  return str_format("{}({})", name(call.operation), arguments);
}

}  // namespace

std::string_view name(Operation operation) {
  constexpr std::array<std::string_view, kOperationCount> kNames = {
      "barrier", "all_reduce",     "reduce",     "broadcast", "all_gather", "gather",
      "scatter", "reduce_scatter", "all_to_all", "split",     "send",       "recv"};
  return kNames[static_cast<size_t>(operation)];
}

uint64_t hash_part(size_t from, size_t to, size_t count) {
  return count == 0 ? 0 : hash_mix(from << 32 | to, count);
}

Extent Call::extent(MemberIndex self) const {
  const Extent own = sizes(self);
  return {own.count, own.balance + site_balance};
}

Extent Call::sizes(MemberIndex self) const {
  Extent extent{data.count, 0};
  for (size_t member = 0; member < sends.size(); ++member) {
    extent.count = std::max<uint64_t>(extent.count, sends[member].count);
    extent.balance += hash_part(self, member, sends[member].count);
    extent.balance -= hash_part(member, self, receives[member].count);
  }
  return extent;
}

size_t Call::size_bytes() const {
  // all_gather lists its one input under every member, and reduce_scatter its one output. The other
  // side of either call is at least as large.
  const size_t sent = data.count + (operation == Operation::all_gather ? 0 : total_count(sends));
  const size_t received = operation == Operation::reduce_scatter ? 0 : total_count(receives);
  return std::max(sent, received) * plait::size_bytes(type);
}

void Call::pack_inputs() const {
  for (const PackedCopy& packed : packed_copies) {
    if (packed.read) pack(packed.array, packed.copy.get());
  }
}

void Call::unpack_outputs() const {
  for (const PackedCopy& packed : packed_copies) {
    if (packed.written) unpack(packed.copy.get(), packed.array);
  }
}

std::string Call::describe() const {
  if (!refusal.empty()) return str_format("{}, refused: {}", name(operation), refusal);
  // The count shown is that of the single input of all_gather and gather, of the single output of
  // scatter, and otherwise of the whole input.
  size_t count = data.count;
  if (operation == Operation::all_gather || operation == Operation::gather) {
    count = largest_count(sends);
  } else if (operation == Operation::scatter) {
    count = receives[root].count;
  } else {
    count += total_count(sends);
  }
  return describe_with(fingerprint(/*sequence=*/0), plait::describe(type, count));
}

std::string describe(const Fingerprint& fingerprint, uint64_t count) {
  // The fingerprint (another member's summary of its call) may have been read from shared memory
  // while its owner was rewriting it.
  if (static_cast<size_t>(fingerprint.operation) >= kOperationCount ||
      static_cast<size_t>(fingerprint.type) >= kDataTypeCount ||
      static_cast<size_t>(fingerprint.reduce_op) >= kReduceOpCount) {
    return "unknown";
  }
  if (fingerprint.refused != 0) return str_format("{}, refused", name(fingerprint.operation));
  return describe_with(fingerprint, has_parts(fingerprint.operation)
                                        ? std::string(name(fingerprint.type))
                                        : describe(fingerprint.type, count));
}

std::string describe(DataType type, uint64_t count) {
  return str_format("{}[{}]", name(type), count);
}

}  // namespace plait
