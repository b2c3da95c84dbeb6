#pragma once

namespace plait {

// ThreadSanitizer tells memory apart by address. Each rank maps a shared file at an address of its
// own, so a race between two ranks would go unseen. While one of these lives, the ranks of this
// process get one mapping for each ring, workspace and shared array, and their orderings are
// checked.
//
// Not for calls that fail halfway: those revoke pages, which needs mappings that are apart.
// Without ThreadSanitizer it does nothing.
class OneAddress {
 public:
  OneAddress();
  OneAddress(const OneAddress&) = delete;
  OneAddress& operator=(const OneAddress&) = delete;
  ~OneAddress();

  static bool supported();
  // How many mappings have been served by an earlier one.
  static int reused();
};

}  // namespace plait
