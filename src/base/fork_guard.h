#pragma once

#include <cstdint>

namespace plait {

// Tells, without a system call, whether the process has become a forked child since this object was
// made. Threads and locks do not survive fork(), so their owners check this before they use or
// release them. Immutable, and safe on any thread.
class ForkGuard {
 public:
  ForkGuard();
  bool in_child() const;

 private:
  uint64_t generation_;
};

// While `withhold` is set, a forked child finds /dev/null at `fd`. The number stays taken in the
// child, so that closing it later cannot hit another file. Has no effect on descriptors from 65,536
// up. Safe on any thread.
void withhold_from_children(int fd, bool withhold);

}  // namespace plait
