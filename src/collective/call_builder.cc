// Turns the arrays that a user passes to a collective into a Call: contiguous regions, with one
// "part" for each member where the operation has parts. Bad arguments throw ArgumentError. A
// builder lives on its caller's stack, and shares no state.

#include "collective/call_builder.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/text.h"
#include "kernels/reduce.h"
#include "kernels/strided.h"
#include "plait/error.h"
#include "plait/instruction.h"

namespace plait {
namespace {

[[noreturn]] void refuse(const std::string& reason) { throw ArgumentError(reason); }

// The address of element `index`, counted in row-major order.
const void* element_at(const Array& array, size_t index) {
  const auto* element = static_cast<const std::byte*>(array.data());
  if (array.contiguous()) return element + index * size_bytes(array.type());
  const std::vector<int64_t> shape = array.shape();
  const std::vector<int64_t> strides = array.strides_bytes();
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) {
    element += static_cast<int64_t>(index % shape[axis]) * strides[axis];
  }
  return element;
}

}  // namespace

std::string CallBuilder::Argument::describe() const {
  return index < 0 ? std::string(name) : str_format("{}[{}]", name, index);
}

void CallBuilder::check_rank(std::string_view argument, Rank rank) const {
  if (rank < 0 || rank >= size_) {
    refuse(str_format("{} is {}, but the group has ranks 0 to {}", argument, rank, size_ - 1));
  }
}

void CallBuilder::set_root(Rank root) {
  check_rank("root", root);
  call_.root = root;
}

void CallBuilder::set_reduction(Reduction reduction) {
  if (static_cast<size_t>(reduction.op) >= kReduceOpCount) refuse("op is not a ReduceOp");
  if (find_reduce_kernel(call_.type, reduction.op, Isa::baseline) == nullptr) {
    refuse(str_format("op {} is not defined for {}", name(reduction.op), name(call_.type)));
  }
  call_.reduction = reduction;
}

void CallBuilder::compress(Compression compression) {
  if (static_cast<size_t>(compression) >= kCompressionCount) {
    refuse(str_format("compress is {}, which is no Compression", static_cast<int>(compression)));
  }
  const auto refuse_for = [&](std::string_view wanted, std::string_view given) {
    refuse(str_format("compress {} is for {}, not for {}", name(compression), wanted, given));
  };
  if (call_.operation != Operation::all_reduce && call_.operation != Operation::reduce_scatter) {
    refuse_for("all_reduce and reduce_scatter", name(call_.operation));
  }
  if (call_.type < DataType::float16 || call_.type > DataType::float64) {
    refuse_for("float16, bfloat16, float32 and float64", name(call_.type));
  }
  const ReduceOp op = call_.reduction.op;
  if (op != ReduceOp::sum && op != ReduceOp::avg && op != ReduceOp::premul_sum) {
    refuse_for("sum, avg and premul_sum", name(op));
  }
  call_.compression = compression;
}

Region CallBuilder::lay_out(const Argument& argument) {
  const Array& array = *argument.array;
  if (static_cast<size_t>(array.type()) >= kDataTypeCount) {
    refuse(str_format("the type of {} is not a DataType", argument.describe()));
  }
  // So that the size in bytes fits in an int64_t for every type.
  constexpr size_t kMaxCount = std::numeric_limits<int64_t>::max() / 16;
  if (array.count() > kMaxCount)
    refuse(str_format("{} has {} elements", argument.describe(), array.count()));
  if (array.count() == 0) return {};
  if (array.data() == nullptr) refuse(str_format("{} is a null pointer", argument.describe()));
  const bool written = argument.use != Use::read;
  if (written && array.read_only()) refuse(str_format("{} is read-only", argument.describe()));
  if (array.owner()) call_.owners.push_back(array.owner());
  if (array.contiguous()) return {static_cast<std::byte*>(array.data()), array.count()};

  if (written && overlaps_itself(array)) {
    refuse(str_format("{} is written, but its elements overlap one another", argument.describe()));
  }
  auto copy = std::make_unique_for_overwrite<std::byte[]>(array.size_bytes());
  const Region region{copy.get(), array.count()};
  call_.packed_copies.push_back({array, std::move(copy), argument.use != Use::write, written});
  return region;
}

Region CallBuilder::one_array(const Array& data, Use use) {
  call_.type = data.type();
  call_.writes_data = use != Use::read;
  return lay_out({&data, "data", /*index=*/-1, use, /*own_part=*/nullptr, /*own_count=*/0});
}

Region CallBuilder::add(const Array& array, std::string_view name, Use use) {
  return lay_out(
      arguments_.emplace_back(Argument{&array, name, -1, use, array.data(), array.count()}));
}

std::vector<Region> CallBuilder::add(const Parts& parts, std::string_view name, Use use) {
  if (parts.is_whole()) return cut(parts, name, use);
  if (std::ssize(parts.arrays()) != size_) {
    refuse(str_format("{} has {} parts, but the group has {} ranks", name, parts.arrays().size(),
                      size_));
  }
  std::vector<Region> regions(size_);
  for (MemberIndex member = 0; member < size_; ++member) {
    const Array& array = parts.arrays()[member];
    const void* const own_part = member == self_ ? array.data() : nullptr;
    regions[member] = lay_out(
        arguments_.emplace_back(Argument{&array, name, member, use, own_part, array.count()}));
  }
  return regions;
}

// Cuts one array into a part for each member: by the given counts, or else equally.
std::vector<Region> CallBuilder::cut(const Parts& parts, std::string_view name, Use use) {
  const Array& whole = parts.arrays()[0];
  const std::span<const size_t> counts = parts.counts();
  if (counts.empty() && whole.count() % size_ != 0) {
    refuse(str_format("{} has {} elements, which do not divide among {} ranks", name, whole.count(),
                      size_));
  }
  if (!counts.empty() && std::ssize(counts) != size_) {
    refuse(str_format("{} has {} counts, but the group has {} ranks", name, counts.size(), size_));
  }
  std::byte* const data = add(whole, name, use).data;
  std::vector<Region> regions(size_);
  size_t start = 0;
  for (MemberIndex member = 0; member < size_; ++member) {
    const size_t count = counts.empty() ? whole.count() / size_ : counts[member];
    if (count > whole.count() - start || (member + 1 == size_ && start + count < whole.count())) {
      refuse(str_format("the counts of {} do not add up to its {} elements", name, whole.count()));
    }
    regions[member] = {data + start * size_bytes(whole.type()), count};
    if (member == self_) {
      arguments_.back().own_part = count == 0 ? nullptr : element_at(whole, start);
      arguments_.back().own_count = count;
    }
    start += count;
  }
  return regions;
}

void CallBuilder::check_own_part_and_overlaps() {
  const Argument& first = arguments_.front();
  call_.type = first.array->type();
  for (const Argument& argument : arguments_) {
    if (argument.array->type() == call_.type) continue;
    refuse(str_format("{} is {}, but {} is {}", argument.describe(), name(argument.array->type()),
                      first.describe(), name(call_.type)));
  }
  if (call_.sends[self_].count != call_.receives[self_].count) {
    refuse(str_format("this rank's own part has {} elements in input, but {} in output",
                      call_.sends[self_].count, call_.receives[self_].count));
  }

  // Sort the arrays by address, and compare each with those that start before its end.
  std::erase_if(arguments_, [](const Argument& argument) { return argument.array->count() == 0; });
  std::ranges::sort(arguments_, {}, [](const Argument& a) { return MemoryRange(*a.array).begin; });
  for (auto a = arguments_.begin(); a != arguments_.end(); ++a) {
    const uintptr_t end = MemoryRange(*a->array).end;
    for (auto b = a + 1; b != arguments_.end() && MemoryRange(*b->array).begin < end; ++b) {
      if (a->use == Use::read && b->use == Use::read) continue;
      // An input and an output may coincide if one of them is exactly this member's own part of the
      // other.
      const bool in_place =
          a->use != b->use && a->own_part != nullptr && a->own_part == b->own_part &&
          (a->own_count == a->array->count() || b->own_count == b->array->count());
      if (in_place || !overlap(*a->array, *b->array)) continue;
      const bool a_first = a->use != Use::read;
      refuse(str_format("{} overlaps {}", (a_first ? a : b)->describe(),
                        (a_first ? b : a)->describe()));
    }
  }
}

void CallBuilder::all_reduce(const Array& data, Reduction reduction) {
  call_.data = one_array(data, Use::both);
  set_reduction(reduction);
}

void CallBuilder::reduce(const Array& data, Rank root, Reduction reduction) {
  set_root(root);
  call_.data = one_array(data, root == self_ ? Use::both : Use::read);
  set_reduction(reduction);
}

void CallBuilder::broadcast(const Array& data, Rank root) {
  set_root(root);
  transfer(data, /*sending=*/root == self_);
}

void CallBuilder::transfer(const Array& data, bool sending) {
  call_.data = one_array(data, sending ? Use::read : Use::write);
}

void CallBuilder::all_gather(const Parts& output, const Array& input) {
  call_.sends.assign(size_, add(input, "input", Use::read));
  call_.receives = add(output, "output", Use::write);
  check_own_part_and_overlaps();
}

void CallBuilder::gather(const Parts& output, const Array& input, Rank root) {
  set_root(root);
  call_.sends.resize(size_);
  call_.sends[root] = add(input, "input", Use::read);
  call_.receives = root == self_ ? add(output, "output", Use::write) : std::vector<Region>(size_);
  check_own_part_and_overlaps();
}

void CallBuilder::scatter(const Array& output, const Parts& input, Rank root) {
  set_root(root);
  call_.receives.resize(size_);
  call_.receives[root] = add(output, "output", Use::write);
  call_.sends = root == self_ ? add(input, "input", Use::read) : std::vector<Region>(size_);
  check_own_part_and_overlaps();
}

void CallBuilder::reduce_scatter(const Array& output, const Parts& input, Reduction reduction) {
  call_.receives.assign(size_, add(output, "output", Use::write));
  call_.sends = add(input, "input", Use::read);
  check_own_part_and_overlaps();
  set_reduction(reduction);
}

void CallBuilder::all_to_all(const Parts& output, const Parts& input) {
  call_.sends = add(input, "input", Use::read);
  call_.receives = add(output, "output", Use::write);
  check_own_part_and_overlaps();
}

}  // namespace plait
