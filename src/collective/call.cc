#include "collective/call.h"

#include <algorithm>
#include <array>

#include "base/hash.h"
#include "base/text.h"
#include "kernels/strided.h"

namespace plait {
namespace {

std::string describe_with(const Fingerprint& call, const std::string& array) {
  if (call.operation == Operation::barrier || call.operation == Operation::split) {
    return concat(name(call.operation), "()");
  }
  return concat(name(call.operation), '(', array,
                reduces(call.operation) ? concat(", ", name(call.reduce_op)) : "",
                call.root == kNoRoot ? "" : concat(", root ", call.root), ')');
}

}  // namespace

std::string_view name(Operation operation) {
  constexpr std::array<std::string_view, kOperationCount> kNames = {
      "barrier", "all_reduce",     "reduce",     "broadcast", "all_gather", "gather",
      "scatter", "reduce_scatter", "all_to_all", "split",     "send",       "recv"};
  return kNames[static_cast<size_t>(operation)];
}

bool reduces(Operation operation) {
  return operation == Operation::all_reduce || operation == Operation::reduce ||
         operation == Operation::reduce_scatter;
}

bool has_parts(Operation operation) {
  return operation >= Operation::all_gather && operation <= Operation::split;
}

uint64_t hash_part(size_t from, size_t to, size_t count) {
  return count == 0 ? 0 : hash_mix(from << 32 | to, count);
}

Extent Call::extent(Rank self) const {
  Extent extent{data.count, 0};
  for (size_t member = 0; member < sends.size(); ++member) {
    extent.count = std::max<uint64_t>(extent.count, sends[member].count);
    extent.balance += hash_part(self, member, sends[member].count);
    extent.balance -= hash_part(member, self, receives[member].count);
  }
  return extent;
}

size_t Call::size_bytes() const {
  size_t sent = data.count;
  size_t received = 0;
  // all_gather sends, and reduce_scatter receives, one array under every member's name.
  for (const Region& part : sends) sent += operation == Operation::all_gather ? 0 : part.count;
  for (const Region& part : receives)
    received += operation == Operation::reduce_scatter ? 0 : part.count;
  return std::max(sent, received) * plait::size_bytes(type);
}

void Call::pack_inputs() const {
  for (const StandIn& stand_in : stand_ins) {
    if (stand_in.read) pack(stand_in.array, stand_in.copy.get());
  }
}

void Call::unpack_outputs() const {
  for (const StandIn& stand_in : stand_ins) {
    if (stand_in.written) unpack(stand_in.copy.get(), stand_in.array);
  }
}

std::string Call::describe() const {
  if (!refusal.empty()) return concat(name(operation), ", refused: ", refusal);
  // Calls with parts show the array that is not cut, or else the whole input.
  size_t count = data.count;
  if (operation == Operation::all_gather || operation == Operation::gather) {
    count = std::ranges::max(sends, {}, &Region::count).count;
  } else if (operation == Operation::scatter) {
    count = receives[root].count;
  } else {
    for (const Region& part : sends) count += part.count;
  }
  return describe_with(fingerprint(0), plait::describe(type, count));
}

std::string describe(const Fingerprint& fingerprint, uint64_t count) {
  // Its owner may have been rewriting it.
  if (static_cast<size_t>(fingerprint.operation) >= kOperationCount ||
      static_cast<size_t>(fingerprint.type) >= kDataTypeCount ||
      static_cast<size_t>(fingerprint.reduce_op) >= kReduceOpCount) {
    return "unknown";
  }
  if (fingerprint.refused != 0) return concat(name(fingerprint.operation), ", refused");
  return describe_with(fingerprint, has_parts(fingerprint.operation)
                                        ? std::string(name(fingerprint.type))
                                        : describe(fingerprint.type, count));
}

std::string describe(DataType type, uint64_t count) { return concat(name(type), '[', count, ']'); }

}  // namespace plait
