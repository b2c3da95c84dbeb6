#pragma once

#include <span>

#include "collective/local/reducer.h"

// A large reduction on one host whose arrays all lie in shared memory (from ctx.empty()), so that
// members can read and write each other's directly. All of it belongs to one call's coroutine,
// which one thread at a time runs.

namespace plait {

// Offers this member's input to the peers for as long as the call runs. If the guard is destroyed
// before end(), the call was cut short. The guard then tells the peers that what they read may be
// wrong, and takes away the pages that they may write.
class SharedInputGuard {
 public:
  explicit SharedInputGuard(const Reducer& reducer);
  SharedInputGuard(const SharedInputGuard&) = delete;
  SharedInputGuard& operator=(const SharedInputGuard&) = delete;
  ~SharedInputGuard();

  // Empty unless the input lies in shared memory.
  const SharedBuffer& buffer() const { return buffer_; }
  // Says that no peer uses the input, or will.
  void end() { buffer_ = {}; }

 private:
  const Reducer& reducer_;
  SharedBuffer buffer_;
};

// `buffers` has each member's input, and must pass can_reduce_directly(). Each member reads its
// slice of all of them, and writes the result straight into the buffers of those that get it. Only
// the two ends of the array, which share a page with other data, go through the workspace. Takes
// one Workspace::step(), and always returns true.
Coroutine<bool> reduce_directly(const Reducer& reducer, std::span<const SharedBuffer> buffers);

// Whether reduce_directly() can run on these. All members get the same answer.
bool can_reduce_directly(const Reducer& reducer, std::span<const SharedBuffer> buffers);

}  // namespace plait
