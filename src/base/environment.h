#pragma once

#include <charconv>
#include <cstdlib>
#include <optional>
#include <string_view>

#include "base/text.h"
#include "plait/error.h"

// Reads settings from environment variables, and words the ArgumentError for a bad one. No state;
// Plait only reads the environment.

namespace plait::environment {

// An empty variable counts as unset.
inline std::string_view variable(const char* name) {
  const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): only read.
  return value != nullptr ? value : "";
}

[[noreturn]] inline void refuse(const char* name, std::string_view expected) {
  throw ArgumentError(
      str_format("{} is {}, but must be {}", name, quote(variable(name)), expected));
}

// Nothing unless the whole text is one number. Ignores the locale.
template <typename Number>
std::optional<Number> parse(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

// Nothing if the variable is unset. Throws ArgumentError unless it is from `least` to `most`.
inline std::optional<int> integer(const char* name, int least, int most) {
  if (variable(name).empty()) return std::nullopt;
  const std::optional<int> number = parse<int>(variable(name));
  if (!number || *number < least || *number > most) {
    refuse(name, str_format("an integer from {} to {}", least, most));
  }
  return number;
}

}  // namespace plait::environment
