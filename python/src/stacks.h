#pragma once

#include "plait/stacks.h"

namespace plait::python {

// The Python stacks of this process's threads, for `plait status --stacks`. The caller must not
// hold the GIL. It returns within about half a second even if another thread keeps the GIL.
detail::Stacks read_stacks();

}  // namespace plait::python
