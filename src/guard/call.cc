// Hashes and words one member's call. No state.

#include "guard/call.h"

#include <algorithm>
#include <array>

#include "base/hash.h"

namespace plait::guard {
namespace {

constexpr std::array kOperationNames = {
    "all_reduce",     "reduce",     "broadcast", "all_gather",        "gather", "scatter",
    "reduce_scatter", "all_to_all", "barrier",   "monitored_barrier", "send",   "recv"};

}  // namespace

uint64_t shape_of(const Call& call) {
  const bool transfer = is_transfer(call.operation);
  const Operation operation = transfer ? Operation::send : call.operation;
  uint64_t hash = hash_mix(hash_text(call.type), static_cast<uint64_t>(operation));
  hash = hash_mix(hash + hash_text(call.reduction), has_parts(operation) ? 0 : call.count);
  hash = hash_mix(hash + call.layout, transfer ? 0 : call.peer);
  return hash | 1;
}

Needs needs_of(const Call& call, MemberIndex self) {
  using enum Operation;
  // Whatever a stream runs next is stuck behind the call until all have come, also behind a send.
  if (call.on_device && call.count > 0) return Needs::all;
  const bool is_root = call.peer == self;
  switch (call.operation) {
    case send:
      return Needs::nobody;
    case recv:
      return Needs::source;
    case barrier:
    case monitored_barrier:
      return Needs::all;
    default:
      break;
  }
  if (call.count == 0) return Needs::nobody;  // A backend may skip the call.
  if (call.operation == broadcast || call.operation == scatter) {
    return is_root ? Needs::nobody : Needs::source;
  }
  return call.peer == kAnyMember || is_root ? Needs::all : Needs::nobody;
}

std::vector<int64_t> list_parts(const Parts& parts, size_t size) {
  std::vector<int64_t> counts = parts.listed;
  counts.resize(size, counts.empty() && parts.only == kAnyMember ? parts.each : 0);
  if (parts.listed.empty() && static_cast<size_t>(parts.only) < size) {
    counts[parts.only] = parts.each;
  }
  return counts;
}

PartKeys::PartKeys(size_t size) {
  uint64_t drawn = 0;
  for (Keys* keys : {&senders_, &receivers_}) {
    for (size_t member = 0; member < size; ++member) {
      keys->sum += keys->by_member.emplace_back(hash_mix(0, ++drawn) | 1);
    }
  }
}

uint64_t PartKeys::Keys::weigh(const Parts& parts) const {
  if (parts.listed.empty()) {
    if (parts.only == kAnyMember) return parts.each * sum;
    const auto only = static_cast<size_t>(parts.only);
    return only < by_member.size() ? parts.each * by_member[only] : 0;
  }
  uint64_t weight = 0;
  for (size_t member = 0; member < std::min(parts.listed.size(), by_member.size()); ++member) {
    weight += parts.listed[member] * by_member[member];
  }
  return weight;
}

uint64_t PartKeys::balance(const Call& call, MemberIndex self) const {
  return senders_.by_member[self] * receivers_.weigh(call.sends) -
         receivers_.by_member[self] * senders_.weigh(call.receives);
}

std::string describe(const Call& call, std::span<const Rank> members) {
  std::string arguments;
  const auto add = [&](std::string_view argument) {
    arguments.append(arguments.empty() ? "" : ", ").append(argument);
  };
  if (!call.type.empty()) add(str_format("{}[{}]", call.type, call.count));
  if (call.tensors != 1) add(str_format("in {} tensors", call.tensors));
  if (!call.reduction.empty()) add(call.reduction);
  const bool has_peer = static_cast<size_t>(call.peer) < members.size();
  if (is_transfer(call.operation)) {
    const char* const direction = call.operation == Operation::send ? "to" : "from";
    add(has_peer ? str_format("{} rank {}", direction, members[call.peer]) : "from any rank");
    if (call.tag != 0) add(str_format("tag {}", call.tag));
  } else if (has_peer) {
    add(str_format("root {}", members[call.peer]));
  }
  return str_format("{}({})", kOperationNames.at(static_cast<size_t>(call.operation)), arguments);
}

std::string describe_group(std::string_view name, std::vector<Rank> members) {
  std::ranges::sort(members);
  return str_format("group {} ({})", quote(name), describe_ranks(members));
}

}  // namespace plait::guard
