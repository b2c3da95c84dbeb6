#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <vector>

#include "base/wire.h"
#include "plait/types.h"

namespace plait {

// An error as a plain value, which protocols can store and send to other ranks. It becomes an
// exception only at the public API. Whoever holds a Failure guards it.
struct Failure {
  enum class Kind : uint8_t { system, argument, mismatch, peer, timeout, cancelled };

  Kind kind = Kind::system;
  std::string text;
  std::vector<Rank> ranks = {};  // Those to blame, as ranks of the world.
  // If set, exception() returns this. With a short `text` and no ranks, such a failure is copied
  // and raised without allocating.
  std::exception_ptr prepared = nullptr;

  // For an exception that was caught inside Plait.
  static Failure from(const std::exception& error);
  // For an exception that has ended `call`. It may be an interrupt, or null.
  static Failure ending(const std::exception_ptr& cause, const std::string& call);
  // The wire format leaves out `prepared`, and cuts `text` to 32 KiB.
  static Failure read(Reader& reader);
  void write(Writer& writer) const;

  [[noreturn]] void raise() const;
  // The Error subclass for `kind`. If there is no memory for it, an Error that says so.
  std::exception_ptr exception() const noexcept;
};

}  // namespace plait
