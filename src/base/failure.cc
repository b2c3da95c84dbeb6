// Converts a Failure (an error as a value) to and from exceptions and the wire format. The only
// state is a constant, preallocated out-of-memory error.

#include "base/failure.h"

#include <new>
#include <string_view>

#include "base/text.h"
#include "plait/error.h"

namespace plait {
namespace {

Failure::Kind kind_of(const Error& error) {
  if (dynamic_cast<const ArgumentError*>(&error) != nullptr) return Failure::Kind::argument;
  if (dynamic_cast<const MismatchError*>(&error) != nullptr) return Failure::Kind::mismatch;
  if (dynamic_cast<const PeerError*>(&error) != nullptr) return Failure::Kind::peer;
  if (dynamic_cast<const TimeoutError*>(&error) != nullptr) return Failure::Kind::timeout;
  if (dynamic_cast<const CancelledError*>(&error) != nullptr) return Failure::Kind::cancelled;
  return Failure::Kind::system;
}

// Made at start-up, while there is memory. Never destroyed, since threads may outlive main().
const auto& out_of_memory_error =
    *new std::exception_ptr(std::make_exception_ptr(Error("out of memory")));

}  // namespace

Failure Failure::from(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
    return {Kind::system, "out of memory"};
  }
  constexpr std::string_view kPrefix = "plait: ";
  std::string_view text = error.what();
  if (text.starts_with(kPrefix)) text.remove_prefix(kPrefix.size());
  const auto* const own = dynamic_cast<const Error*>(&error);
  if (own == nullptr) return {Kind::system, std::string(text)};
  return {kind_of(*own), std::string(text), own->ranks()};
}

Failure Failure::ending(const std::exception_ptr& cause, const std::string& call) {
  try {
    if (cause) std::rethrow_exception(cause);
  } catch (const Error& error) {
    return from(error);
  } catch (const std::bad_alloc& error) {
    return from(error);
  } catch (const std::logic_error& error) {
    return from(error);
  } catch (...) {  // NOLINT(bugprone-empty-catch): an interrupt, whose what() may need the GIL.
  }
  return {Kind::cancelled, call + " was interrupted"};
}

Failure Failure::read(Reader& reader) {
  // The elements of a braced list are evaluated from left to right.
  return {reader.get<Kind>(), reader.get_text(), reader.get_list<Rank>()};
}

void Failure::write(Writer& writer) const {
  constexpr size_t kMaxTextBytes = 32 << 10;
  writer.put(kind).put_text(shorten(text, kMaxTextBytes)).put_list(ranks);
}

void Failure::raise() const { std::rethrow_exception(exception()); }

std::exception_ptr Failure::exception() const noexcept try {
  if (prepared) return prepared;
  switch (kind) {
    case Kind::argument:
      return std::make_exception_ptr(ArgumentError(text, ranks));
    case Kind::mismatch:
      return std::make_exception_ptr(MismatchError(text, ranks));
    case Kind::peer:
      return std::make_exception_ptr(PeerError(text, ranks));
    case Kind::timeout:
      return std::make_exception_ptr(TimeoutError(text, ranks));
    case Kind::cancelled:
      return std::make_exception_ptr(CancelledError(text, ranks));
    default:
      return std::make_exception_ptr(Error(text, ranks));
  }
} catch (const std::bad_alloc&) {
  return out_of_memory_error;
}

}  // namespace plait
