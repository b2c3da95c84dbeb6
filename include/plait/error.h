#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "plait/export.h"
#include "plait/types.h"

namespace plait {

// The base of every error that Plait throws. A plain Error means that the system refused a
// resource. Out of memory, a call may also throw std::bad_alloc. what() starts with "plait: ".
class PLAIT_API Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, std::vector<Rank> ranks = {});

  // The ranks that died, left or were late, as ranks of the world. Empty if none is to blame.
  const std::vector<Rank>& ranks() const { return *ranks_; }

 private:
  std::shared_ptr<const std::vector<Rank>> ranks_;  // Shared, so that copying cannot throw.
};

// This rank passed a wrong argument or setting. Nothing was touched and the group stays usable.
class PLAIT_API ArgumentError : public Error {
 public:
  using Error::Error;
};

// Ranks disagree on a call, or one of them refused it. Outputs are untouched and the group stays
// usable.
class PLAIT_API MismatchError : public Error {
 public:
  using Error::Error;
};

// After the three errors below outputs are undefined, and the group throws that first error from
// every call but shrink().

// A rank that the call needs has died, left or given up.
class PLAIT_API PeerError : public Error {
 public:
  using Error::Error;
};

class PLAIT_API TimeoutError : public Error {
 public:
  using Error::Error;
};

// This rank cancelled the call, or aborted or closed its group.
class PLAIT_API CancelledError : public Error {
 public:
  using Error::Error;
};

}  // namespace plait
