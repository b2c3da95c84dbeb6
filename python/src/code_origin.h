#pragma once

// Tells the user's own Python code from that of libraries. The only state is the folder of the
// standard library, which is set once.

#include <cstdint>

#include "frames.h"

namespace plait::python {

enum class CodeOrigin : uint8_t {
  user,
  installed,  // A library's, or the program's if that is installed too.
  framework,  // PyTorch's, Plait's, the standard library's, or generated. Never a call site.
};

// Both need the GIL. The first must be called once, before the second.
void locate_standard_library();
CodeOrigin origin_of(const Frame& frame);

}  // namespace plait::python
