#pragma once

#include <string>
#include <vector>

#include "plait/export.h"

// How the Python package gives `plait status --stacks` its threads' stacks. Not part of the API.

namespace plait::detail {

struct StackFrame {
  std::string file;
  int line = 0;
  std::string function;
};

struct ThreadStack {
  std::string name;                // May be empty.
  std::vector<StackFrame> frames;  // Innermost first.
};

struct Stacks {
  std::vector<ThreadStack> threads = {};  // The main thread first.
  std::string note = {};                  // What else the user should know, if anything.
};

// `read` serves all of this process's contexts. One of Plait's threads calls it, and holds no lock
// meanwhile. It must return within about a second, since closing a context waits for it.
PLAIT_API void set_stack_reader(Stacks (*read)());

}  // namespace plait::detail
