// Makes one member's arrays for a planned call, submits the call, and compares the output with
// values that it computes serially from the plan.

#include "simulator/call_checker.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/arithmetic.h"
#include "collective/call_builder.h"
#include "plait/group.h"

namespace plait::sim {
namespace {

using Mistake = CallPlan::Mistake;

template <typename T>
void put(std::byte* place, T value) {
  std::memcpy(place, &value, sizeof(T));
}

// Integers round toward zero and wrap; floats round to nearest even.
void store(DataType type, std::byte* place, double value) {
  const auto whole = static_cast<int64_t>(value);
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  switch (type) {
    case DataType::uint8:
      return put(place, static_cast<uint8_t>(whole));
    case DataType::int32:
      return put(place, static_cast<int32_t>(whole));
    case DataType::int64:
      return put(place, whole);
    case DataType::bfloat16:
      return put(place, static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
    case DataType::float32:
      return put(place, bits);
    default:
      return put(place, value);
  }
}

uint64_t hash_bytes(Bytes bytes) {
  uint64_t hash = 0;
  for (size_t start = 0; start < bytes.size(); start += sizeof(hash)) {
    uint64_t word = 0;
    std::memcpy(&word, &bytes[start], std::min(sizeof(word), bytes.size() - start));
    hash = hash_mix(hash, word);
  }
  return hash;
}

double factor_of(Rank member) { return 1 + member % 3; }

size_t total(const std::vector<size_t>& counts, size_t first) {
  return std::accumulate(counts.begin(), counts.begin() + static_cast<ptrdiff_t>(first), size_t{0});
}

}  // namespace

bool is_rooted(Operation operation) {
  return operation == Operation::reduce || operation == Operation::broadcast ||
         operation == Operation::gather || operation == Operation::scatter;
}

bool is_reduction(Operation operation) {
  return operation == Operation::all_reduce || operation == Operation::reduce ||
         operation == Operation::reduce_scatter;
}

std::string CallPlan::describe() const {
  return str_format(
      "{}({}{}{}{}{}{}{}{}{}{})", name(operation), plait::describe(type, count),
      uneven ? ", uneven" : "", is_reduction(operation) ? str_format(", {}", name(op)) : "",
      is_rooted(operation) ? str_format(", root {}", root) : "",
      operation == Operation::send ? str_format(", {} to {}", root, receiver) : "",
      key.empty() ? "" : ", key " + key, finds_source ? ", finds its source" : "",
      in_place ? ", in place" : "", sharing == Sharing::none ? "" : ", shared",
      mistake == Mistake::none
          ? ""
          : str_format(", mistake {} of member {}", static_cast<int>(mistake), mistaken_member));
}

CallChecker::CallChecker(SimRank& rank, GroupCore& group, const CallPlan& plan, bool receiving)
    : rank_(rank),
      plan_(plan),
      self_(group.channel().self()),
      size_(group.channel().size()),
      receiving_(receiving) {
  if (plan_.mistaken_member == self_) make_mistake();
  make_arrays();
  input_hash_ = hash_bytes(bytes(input_));
  untouched_hash_ = output_hash();
  submit(group);
}

void CallChecker::make_mistake() {
  refuses_ = plan_.mistake == Mistake::refusal;
  extra_count_ = plan_.mistake == Mistake::count ? 1 : 0;
  if (plan_.mistake == Mistake::operation) {
    plan_.operation =
        plan_.operation == Operation::all_gather ? Operation::barrier : Operation::all_gather;
  } else if (plan_.mistake == Mistake::type) {
    plan_.type = plan_.type == DataType::int32 ? DataType::float32 : DataType::int32;
    refuses_ = is_reduction(plan_.operation) && plan_.op > ReduceOp::max;
  } else if (plan_.mistake == Mistake::root) {
    plan_.root = (plan_.root + 1) % size_;
  } else if (plan_.mistake == Mistake::reduce_op) {
    plan_.op = plan_.op == ReduceOp::sum ? ReduceOp::max : ReduceOp::sum;
  }
}

// How many elements of `from`'s input go to `to`.
size_t CallChecker::part_count(Rank from, Rank to) const {
  const Operation operation = plan_.operation;
  if (!plan_.uneven || !has_parts(operation)) return plan_.count + extra_count_;
  if (operation == Operation::all_gather || operation == Operation::gather) to = 0;
  if (operation == Operation::scatter || operation == Operation::reduce_scatter) from = 0;
  const uint64_t drawn = hash_mix(hash_mix(~plan_.salt, from), to);
  return (drawn % 5 == 0 ? 0 : drawn / 5 % (plan_.count + 1)) + extra_count_;
}

// Small whole numbers, so that their sums are exact in float32 in any order. `to` is 0 for an
// input that has no parts.
double CallChecker::value(Rank from, Rank to, size_t index) const {
  const uint64_t place = (static_cast<uint64_t>(from) << 14 | to) << 32 | index;
  const auto drawn = static_cast<int>(hash_mix(plan_.salt, place) & 255);
  const bool is_signed = plan_.type != DataType::uint8;
  if (is_reduction(plan_.operation) && plan_.op == ReduceOp::product) return drawn % 2 * 2 - 1;
  if (plan_.inexact) return static_cast<float>(drawn + 1) / 7;
  return is_signed ? drawn - 128 : drawn;
}

double CallChecker::reduced(Rank to, size_t index) const {
  double result = value(0, to, index);
  for (Rank member = 1; member < size_; ++member) {
    const double next = value(member, to, index);
    switch (plan_.op) {
      case ReduceOp::product:
        result *= next;
        break;
      case ReduceOp::min:
        result = std::min(result, next);
        break;
      case ReduceOp::max:
        result = std::max(result, next);
        break;
      case ReduceOp::bxor:
        result = static_cast<int>(result) ^ static_cast<int>(next);
        break;
      default:
        result += plan_.op == ReduceOp::premul_sum ? next * factor_of(member) : next;
    }
  }
  return plan_.op == ReduceOp::avg ? result / size_ : result;
}

CallChecker::Buffer CallChecker::allocate(size_t count) {
  const uint64_t drawn = hash_mix(plan_.salt + count, self_);
  const bool shared = plan_.sharing == CallPlan::Sharing::all ||
                      (plan_.sharing == CallPlan::Sharing::some && drawn % 2 == 0);
  const size_t element_bytes = size_bytes(plan_.type);
  // Half of the arrays end where their allocation does, so that AddressSanitizer sees an overrun.
  const size_t size = count * element_bytes;
  const size_t offset = drawn / 2 % 2 == 0 ? round_up(size, Memory::kPageBytes) - size
                                           : drawn / 4 % 16 * element_bytes;
  std::byte* const data = rank_.process().memory().allocate(offset + size, shared) + offset;
  std::memset(data, 0xAB, size);
  return {data, count};
}

void CallChecker::fill(std::byte* data, Rank to) const {
  const size_t element_bytes = size_bytes(plan_.type);
  for (size_t i = 0, count = part_count(self_, to); i < count; ++i) {
    store(plan_.type, data + i * element_bytes, value(self_, to, i));
  }
}

void CallChecker::make_arrays() {
  const Operation operation = plan_.operation;
  if (operation == Operation::barrier) return;
  const bool is_root = operation == Operation::send ? !receiving_ : plan_.root == self_;
  const size_t element_bytes = size_bytes(plan_.type);
  if (!has_parts(operation)) {
    const Buffer data = allocate(part_count(0, 0));
    if (is_reduction(operation) || is_root) fill((input_ = data).data, 0);
    if (operation == Operation::all_reduce || (operation == Operation::reduce) == is_root) {
      output_ = data;
    }
    return;
  }
  const bool gathers = operation == Operation::all_gather || operation == Operation::gather;
  const bool scatters = operation == Operation::scatter || operation == Operation::reduce_scatter;
  for (Rank member = 0; member < size_; ++member) {
    if (gathers ? member == 0 : operation != Operation::scatter || is_root) {
      input_counts_.push_back(part_count(self_, member));
    }
    if (scatters ? member == 0 : operation != Operation::gather || is_root) {
      output_counts_.push_back(part_count(member, self_));
    }
  }
  input_ = allocate(total(input_counts_, input_counts_.size()));
  output_ = allocate(total(output_counts_, output_counts_.size()));
  if (plan_.in_place && operation == Operation::all_gather) {
    input_.data = output_.data + total(output_counts_, self_) * element_bytes;
  } else if (plan_.in_place && operation == Operation::reduce_scatter) {
    output_.data = input_.data + total(input_counts_, self_) * element_bytes;
  }
  std::byte* part = input_.data;
  for (Rank member = 0; member < std::ssize(input_counts_); ++member) {
    fill(part, member);
    part += input_counts_[member] * element_bytes;
  }
}

Call CallChecker::build() const {
  Call call(receiving_ ? Operation::recv : plan_.operation);
  if (refuses_) {
    call.refusal = "a wrong argument";
    return call;
  }
  CallBuilder builder(call, self_, size_);
  const Array input = array(input_);
  const Array output = array(output_);
  const Array& data = output_.data != nullptr ? output : input;
  const Parts inputs(input, input_counts_);
  const Parts outputs(output, output_counts_);
  const Reduction reduction(plan_.op, factor_of(self_));
  switch (plan_.operation) {
    case Operation::all_reduce:
      builder.all_reduce(data, reduction);
      break;
    case Operation::reduce:
      builder.reduce(data, plan_.root, reduction);
      break;
    case Operation::broadcast:
      if (!plan_.finds_source) builder.broadcast(data, plan_.root);
      break;
    case Operation::all_gather:
      builder.all_gather(outputs, input);
      break;
    case Operation::gather:
      builder.gather(outputs, input, plan_.root);
      break;
    case Operation::scatter:
      builder.scatter(output, inputs, plan_.root);
      break;
    case Operation::reduce_scatter:
      builder.reduce_scatter(output, inputs, reduction);
      break;
    case Operation::all_to_all:
      builder.all_to_all(outputs, inputs);
      break;
    case Operation::send:
      builder.transfer(data, !receiving_);
      break;
    default:
      break;
  }
  // Receivers with an odd index let Plait allocate the array.
  if (plan_.finds_source && (plan_.root == self_ || self_ % 2 == 0)) {
    builder.transfer(data, plan_.root == self_);
  }
  return call;
}

void CallChecker::submit(GroupCore& group) {
  const Seconds timeout = group.timeout();
  if (plan_.operation == Operation::send) {
    const Rank source = plan_.any_source ? kAnySource : plan_.root;
    completion_ =
        group.submitter().submit_transfer(build(), receiving_ ? source : plan_.receiver, plan_.tag,
                                          timeout, CallSubmitter::Waiting::at_once);
  } else if (plan_.key.empty()) {
    completion_ = group.submitter().submit(build(), timeout);
  } else {
    using Role = KeyedRequest::Role;
    KeyedRequest request(build(), plan_.key);
    if (plan_.finds_source && !refuses_) {
      request.role = self_ % 2 == 0 ? Role::receiver : Role::receiver_without_array;
      if (plan_.root == self_) {
        request.role = Role::source;
        request.shape = array(input_).shape();
      }
    }
    completion_ = group.submitter().submit_keyed(std::move(request), timeout, false);
  }
}

std::optional<std::string> CallChecker::compare(const std::byte* output) const {
  const Operation operation = plan_.operation;
  const bool from_each = operation == Operation::all_gather || operation == Operation::gather ||
                         operation == Operation::all_to_all;
  const bool to_each = operation == Operation::scatter || operation == Operation::reduce_scatter ||
                       operation == Operation::all_to_all;
  const Rank to = to_each ? self_ : 0;
  const size_t element_bytes = size_bytes(plan_.type);
  for (Rank part = 0; part < (from_each ? size_ : 1); ++part) {
    const Rank from = from_each ? part : plan_.root;
    for (size_t i = 0, count = part_count(from, to); i < count; ++i, output += element_bytes) {
      const double wanted = is_reduction(operation) ? reduced(to, i) : value(from, to, i);
      std::byte exact[sizeof(double)];
      store(plan_.type, exact, wanted);
      if (std::memcmp(output, exact, element_bytes) == 0) continue;
      if (plan_.inexact && is_reduction(operation) &&
          std::abs(Reader({output, element_bytes}).get<float>() / wanted - 1) < 1e-7 * size_) {
        continue;
      }
      return str_format("element {} of part {} is not {}", i, part, wanted);
    }
  }
  return std::nullopt;
}

uint64_t CallChecker::output_hash() const {
  if (!completion_ || !completion_->failure) return hash_bytes(bytes(output_));
  std::vector<std::byte> kept(bytes(output_).begin(), bytes(output_).end());
  for (size_t i = 0; i < kept.size(); ++i) {
    if (rank_.process().memory().revoked(output_.data + i)) kept[i] = {};
  }
  return hash_bytes(kept);
}

std::optional<std::string> CallChecker::check_result() {
  const std::optional<Failure>& failure = completion_->failure;
  const bool overlap = output_.data == input_.data || plan_.in_place;
  final_hash_ = output_hash();
  if (!overlap && hash_bytes(bytes(input_)) != input_hash_) return "an input was written";
  if (!overlap && input_.count != 0) std::memset(input_.data, 0xCD, bytes(input_).size());
  if (failure) {
    const bool untouched = final_hash_ == untouched_hash_;
    if (failure->kind == Failure::Kind::mismatch && !untouched) return "a mismatch wrote output";
    return std::nullopt;
  }
  if (plan_.mistake != Mistake::none) return "it succeeded in spite of the mistake";
  if ((receiving_ || plan_.finds_source) && completion_->source != plan_.root) {
    return "it names the wrong source";
  }
  if (plan_.finds_source && plan_.root != self_ && self_ % 2 != 0) {
    const std::optional<Array>& made = completion_->result;
    if (!made || made->type() != plan_.type || made->count() != plan_.count) return "no such array";
    return compare(static_cast<const std::byte*>(made->data()));
  }
  return output_.count == 0 ? std::nullopt : compare(output_.data);
}

}  // namespace plait::sim
