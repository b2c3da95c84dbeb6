#pragma once

// Converts between Python's values and a pipeline's messages. All functions need the GIL.

#include "gil.h"
#include "plait/pipeline.h"

namespace plait::python {

// For an edge within a rank. The consumer gets the same object.
pipeline::Message to_local_message(nb::handle value);
// For an edge to another rank. It shares the memory of the value's arrays. Throws NotAnArray, or
// what plait._values.encode() raises.
pipeline::Message to_remote_message(nb::handle value);

nb::object to_value(const pipeline::Message& message);

}  // namespace plait::python
