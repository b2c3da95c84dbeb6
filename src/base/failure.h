#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <vector>

#include "base/wire.h"
#include "plait/types.h"

namespace plait {

// An error as a value, which protocols can keep and send. It becomes an exception only at the API.
struct Failure {
  enum class Kind : uint8_t { system, argument, mismatch, peer, timeout, cancelled };

  Kind kind = Kind::system;
  std::string text;
  std::vector<Rank> ranks = {};
  // If set, exception() returns this. With a short `text` and no ranks, such a failure is copied
  // and raised without allocating.
  std::exception_ptr prepared = nullptr;

  // For an exception that was caught inside Plait.
  static Failure from(const std::exception& error);
  static Failure read(Reader& reader);
  void write(Writer& writer) const;

  [[noreturn]] void raise() const;
  // If there is no memory for the right error, an Error that says so.
  std::exception_ptr exception() const noexcept;
};

}  // namespace plait
