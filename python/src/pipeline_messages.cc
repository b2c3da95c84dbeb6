// Most messages between ranks are one floating-point tensor. Those bypass plait._values, whose
// Python code is slow when a large layer has just emptied the caches. The GIL guards the only
// state: cached Python objects, which are never released.

#include "pipeline_messages.h"

#include <string_view>
#include <utility>

#include "arrays.h"
#include "python_ref.h"

namespace plait::python {
namespace {

// The notes of such messages. Neither is JSON, as those of plait._values are.
constexpr std::string_view kTensor = "t";
constexpr std::string_view kTensorThatRequiresGrad = "T";

nb::object values_function(const char* name) {
  static nb::handle module;
  if (!module.is_valid()) module = nb::module_::import_("plait._values").release();
  return module.attr(name);
}

}  // namespace

pipeline::Message to_local_message(nb::handle value) {
  const std::shared_ptr<PythonRef> ref = make_ref(false);
  ref->object = nb::borrow(value);
  return {.object = ref};
}

pipeline::Message to_remote_message(nb::handle value) {
  pipeline::Message message;
  if (std::optional<Array> tensor = borrow_float_tensor(value)) {
    message.note = nb::cast<bool>(value.attr("requires_grad")) ? kTensorThatRequiresGrad : kTensor;
    message.arrays.push_back(std::move(*tensor));
    return message;
  }
  const nb::object encoded = call_python(values_function("encode"), value);
  const auto note = nb::cast<nb::bytes>(encoded[0]);
  message.note.assign(note.c_str(), note.size());
  for (const nb::handle array : nb::cast<nb::list>(encoded[1])) {
    message.arrays.push_back(borrow_array(array, false));
  }
  return message;
}

nb::object to_value(const pipeline::Message& message) {
  if (message.object) return static_cast<PythonRef*>(message.object.get())->object;
  const bool requires_grad = message.note == kTensorThatRequiresGrad;
  if (message.arrays.size() == 1 && (requires_grad || message.note == kTensor)) {
    return export_float_tensor(message.arrays[0], requires_grad);
  }
  nb::list arrays;
  for (const Array& array : message.arrays) arrays.append(export_with_shape(array));
  return call_python(values_function("decode"), nb::bytes(message.note.data(), message.note.size()),
                     arrays);
}

}  // namespace plait::python
