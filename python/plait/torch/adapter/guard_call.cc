// Describes the call of a c10d operator for the guard. The only state is a constant table of names.

#include "guard_call.h"

#include <array>
#include <map>
#include <string_view>

namespace plait::adapter {
namespace {

using GuardOperation = guard::Operation;
using TensorPointers = c10::SmallVector<const at::Tensor*, 8>;

// Operators that a backend serves alike count as one, so that ranks may mix them.
const std::map<std::string_view, GuardOperation> kGuardedOperators = {
    {"c10d::allreduce_", GuardOperation::all_reduce},
    {"c10d::allreduce_coalesced_", GuardOperation::all_reduce},
    {"c10d::reduce_", GuardOperation::reduce},
    {"c10d::broadcast_", GuardOperation::broadcast},
    {"c10d::allgather_", GuardOperation::all_gather},
    {"c10d::_allgather_base_", GuardOperation::all_gather},
    {"c10d::allgather_coalesced_", GuardOperation::all_gather},
    {"c10d::allgather_into_tensor_coalesced_", GuardOperation::all_gather},
    {"c10d::gather_", GuardOperation::gather},
    {"c10d::gather_into_tensor_", GuardOperation::gather},
    {"c10d::scatter_", GuardOperation::scatter},
    {"c10d::reduce_scatter_", GuardOperation::reduce_scatter},
    {"c10d::_reduce_scatter_base_", GuardOperation::reduce_scatter},
    {"c10d::reduce_scatter_tensor_coalesced_", GuardOperation::reduce_scatter},
    {"c10d::alltoall_", GuardOperation::all_to_all},
    {"c10d::alltoall_base_", GuardOperation::all_to_all},
    {"c10d::barrier", GuardOperation::barrier},
    {"c10d::monitored_barrier_", GuardOperation::monitored_barrier},
    {"c10d::send", GuardOperation::send},
    {"c10d::recv_", GuardOperation::recv},
    {"c10d::recv_any_source_", GuardOperation::recv}};

// "float32", as in Python.
std::string_view dtype_name(at::ScalarType type) {
  static const auto& names = *new auto([] {
    std::array<std::string, c10::NumScalarTypes> all;
    for (size_t index = 0; index < all.size(); ++index) {
      try {
        all[index] = c10::getDtypeNames(static_cast<at::ScalarType>(index)).first;
      } catch (const std::exception&) {
        all[index] = c10::toString(static_cast<at::ScalarType>(index));
      }
    }
    return all;
  }());
  return names.at(static_cast<size_t>(type));
}

std::string_view reduction_name(const c10::IValue& value) {
  constexpr std::array<std::string_view, 9> kNames = {"sum",  "avg", "product", "min",       "max",
                                                      "band", "bor", "bxor",    "premul_sum"};
  const size_t index = unbox<c10d::ReduceOp>(value)->op_;
  return index < kNames.size() ? kNames[index] : "another reduction";
}

// The value is a tensor, or a list of tensors or of such lists.
void collect_tensors(const c10::IValue& value, TensorPointers& tensors) {
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) collect_tensors(item, tensors);
  } else if (value.isTensor() && value.toTensor().defined()) {
    tensors.push_back(&value.toTensor());
  }
}

const at::Tensor* first_tensor(const c10::IValue& value) {
  if (value.isList())
    return value.toListRef().empty() ? nullptr : first_tensor(value.toListRef()[0]);
  return value.isTensor() && value.toTensor().defined() ? &value.toTensor() : nullptr;
}

TensorPointers tensors_at(OperatorReader::Arguments arguments, int position) {
  TensorPointers tensors;
  if (position >= 0) collect_tensors(arguments[position], tensors);
  return tensors;
}

int64_t count_elements(const TensorPointers& tensors) {
  int64_t count = 0;
  for (const at::Tensor* tensor : tensors) count += tensor->numel();
  return count;
}

uint64_t hash_layout(const TensorPointers& tensors) {
  uint64_t hash = 0;
  for (const at::Tensor* tensor : tensors) {
    hash = hash * 0x9e3779b97f4a7c15 + (tensor->numel() << 8) +
           static_cast<uint64_t>(tensor->scalar_type());
  }
  return hash;
}

// One tensor for each member, or else tensors that are cut into equal parts.
guard::Parts parts_of(const TensorPointers& tensors, int size, bool is_coalesced) {
  if (is_coalesced || std::ssize(tensors) != size) return {count_elements(tensors) / size};
  guard::Parts parts;
  parts.listed.reserve(size);
  for (const at::Tensor* tensor : tensors) parts.listed.push_back(tensor->numel());
  return parts;
}

// Splits count the rows of one tensor. Without any, the parts are equal.
guard::Parts split_parts(const at::Tensor& tensor, const c10::IValue& splits, int size) {
  guard::Parts parts{.each = tensor.numel() / size, .listed = splits.toIntVector()};
  const int64_t row = tensor.dim() > 0 && tensor.size(0) > 0 ? tensor.numel() / tensor.size(0) : 0;
  for (int64_t& part : parts.listed) part *= row;
  return parts;
}

}  // namespace

std::optional<OperatorReader> OperatorReader::of(const c10::FunctionSchema& schema) {
  const auto known = kGuardedOperators.find(schema.name());
  if (known == kGuardedOperators.end()) return std::nullopt;
  OperatorReader reader;
  reader.operation_ = known->second;
  reader.is_coalesced_ = schema.name().ends_with("coalesced_");
  for (int position = 0; position < std::ssize(schema.arguments()); ++position) {
    const std::string& name = schema.arguments()[position].name();
    if (name == "input_split_sizes") {
      reader.input_splits_ = position;
    } else if (name == "output_split_sizes") {
      reader.output_splits_ = position;
    } else if (name.starts_with("input") || name.starts_with("tensor")) {
      reader.inputs_ = position;
    } else if (name.starts_with("output")) {
      reader.outputs_ = position;
    }
    if (name == "process_group") reader.group_ = position;
    if (name == "reduce_op") reader.reduction_ = position;
    if (name == "root_rank" || name == "dst" || name == "src") reader.peer_ = position;
    if (name == "tag") reader.tag_ = position;
    if (name == "async_op") reader.asynchronous_ = position;
  }
  if (reader.group_ < 0 || reader.inputs_ < 0) return std::nullopt;
  return reader;
}

c10::intrusive_ptr<c10d::ProcessGroup> OperatorReader::group(Arguments arguments) const {
  return unbox<c10d::ProcessGroup>(arguments[group_]);
}

std::optional<c10::Device> OperatorReader::device(Arguments arguments) const {
  const at::Tensor* tensor = first_tensor(arguments[inputs_]);
  if (tensor == nullptr && outputs_ >= 0) tensor = first_tensor(arguments[outputs_]);
  if (tensor == nullptr || tensor->device().is_meta()) return std::nullopt;
  return tensor->device();
}

bool OperatorReader::is_asynchronous(Arguments arguments) const {
  return asynchronous_ < 0 ? operation_ != GuardOperation::monitored_barrier
                           : arguments[asynchronous_].toBool();
}

guard::Call OperatorReader::call(Arguments arguments, int member, int size) const {
  using enum guard::Operation;
  guard::Call call{operation_};
  if (operation_ == barrier || operation_ == monitored_barrier) return call;
  if (reduction_ >= 0) call.reduction = reduction_name(arguments[reduction_]);
  if (peer_ >= 0) call.peer = static_cast<Rank>(arguments[peer_].toInt());
  if (tag_ >= 0) call.tag = arguments[tag_].toInt();

  const TensorPointers inputs = tensors_at(arguments, inputs_);
  const TensorPointers outputs = tensors_at(arguments, outputs_);
  // The tensors that every member has alike, and that are not a list by member.
  const TensorPointers& own =
      operation_ == scatter || operation_ == reduce_scatter ? outputs : inputs;
  if (!own.empty()) call.type = dtype_name(own[0]->scalar_type());
  call.count = count_elements(own);
  if (own.size() > 1 && operation_ != all_to_all) {
    call.tensors = own.size();
    call.layout = hash_layout(own);
  }
  // With several tensors on a rank, `layout` covers the sizes.
  if (call.tensors > 1) return call;

  const bool is_root = call.peer == member;
  if (operation_ == all_gather || operation_ == gather) {
    call.sends = {call.count, call.peer};
    if (is_root || operation_ == all_gather) call.receives = parts_of(outputs, size, is_coalesced_);
  } else if (operation_ == reduce_scatter || operation_ == scatter) {
    call.receives = {call.count, call.peer};
    if (is_root || operation_ == reduce_scatter) call.sends = parts_of(inputs, size, is_coalesced_);
    if (operation_ == reduce_scatter) call.count = count_elements(inputs);
  } else if (operation_ == all_to_all && input_splits_ < 0) {
    call.sends = parts_of(inputs, size, false);
    call.receives = parts_of(outputs, size, false);
  } else if (operation_ == all_to_all && !inputs.empty() && !outputs.empty()) {
    call.sends = split_parts(*inputs[0], arguments[input_splits_], size);
    call.receives = split_parts(*outputs[0], arguments[output_splits_], size);
  }
  return call;
}

}  // namespace plait::adapter
