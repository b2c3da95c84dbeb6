#pragma once

// Converts between Python's arrays and plait::Array without copying. All functions need the GIL.

#include <optional>
#include <string>

#include "gil.h"
#include "plait/array.h"

namespace plait::python {

// Why an object cannot serve as an array: the rest of a sentence that starts with its name.
struct NotAnArray {
  std::string reason;
};

// A view of the object's own memory, never of a copy, that keeps it alive. Throws NotAnArray.
// Pass `outlives_call` if the library may still hold the array after the current call has returned.
Array borrow_array(nb::handle object, bool outlives_call);
// The same, but throws an ArgumentError that calls the object `name`.
Array require_array(const std::string& name, nb::handle object, bool outlives_call);

// Like borrow_array() for a dense CPU tensor of PyTorch's own class that has floating-point
// elements of 16 bits or more. Returns nothing for any other object.
std::optional<Array> borrow_float_tensor(nb::handle object);
// The inverse, for a contiguous array that the library made. Throws Error for another type.
nb::object export_float_tensor(const Array& array, bool requires_grad);

// The bytes of a contiguous array that the library made, as a NumPy array that shares its owner.
nb::object export_bytes(const Array& array);

// Those bytes and the array's shape, as plait._values.decode() takes them.
nb::tuple export_with_shape(const Array& array);

// The same memory as an array with the right shape and type.
nb::object export_array(const Array& array);

}  // namespace plait::python
