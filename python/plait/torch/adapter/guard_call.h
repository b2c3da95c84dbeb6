#pragma once

#include <ATen/core/function_schema.h>
#include <plait/guard.h>

#include <optional>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace plait::adapter {

// As IValue::toCustomClass(), without its slow check of a type that the schema has fixed.
template <typename T>
c10::intrusive_ptr<T> unbox(const c10::IValue& value) {
  return c10::static_intrusive_pointer_cast<T>(value.toObjectRef().getSlot(0).toCapsule());
}

// Reads the boxed arguments of one c10d operator. It finds them by their names in the schema, which
// are the same in all versions of PyTorch. Immutable.
class OperatorReader {
 public:
  using Arguments = c10::ArrayRef<c10::IValue>;

  // Nothing if the guard does not know the operator.
  static std::optional<OperatorReader> of(const c10::FunctionSchema& schema);

  c10::intrusive_ptr<c10d::ProcessGroup> group(Arguments arguments) const;
  // Nothing for a call without tensors, or whose tensors hold no data, as in tracing.
  std::optional<c10::Device> device(Arguments arguments) const;
  bool is_asynchronous(Arguments arguments) const;
  guard::Call call(Arguments arguments, int member, int size) const;

 private:
  // Positions among the arguments; -1 for those that the operator lacks.
  int group_ = -1;
  int inputs_ = -1;
  int outputs_ = -1;
  int input_splits_ = -1;
  int output_splits_ = -1;
  int reduction_ = -1;
  int peer_ = -1;
  int tag_ = -1;
  int asynchronous_ = -1;
  guard::Operation operation_ = guard::Operation::barrier;
  bool is_coalesced_ = false;
};

}  // namespace plait::adapter
