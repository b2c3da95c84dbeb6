#pragma once

#include <cstdint>

namespace plait {

// Tells whether this is still the process that made it, without a system call. Threads and locks
// do not survive fork(), so whatever owns some checks this before it uses or releases them.
class ForkGuard {
 public:
  ForkGuard();
  bool in_child() const;

 private:
  uint64_t generation_;
};

// While set, a forked child finds /dev/null at `fd`. The number stays taken there, so that closing
// it later cannot hit another file.
void withhold_from_children(int fd, bool withhold);

}  // namespace plait
