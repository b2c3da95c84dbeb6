#pragma once

#include <fmt/core.h>

#include <exception>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "base/ids.h"
#include "plait/types.h"

// Formatting for error messages and warnings. No state.

namespace plait {

// The part of str_format() that is not a template.
std::string str_vformat(fmt::string_view format, fmt::format_args arguments);

// The type that {fmt} gets for an argument: an Id is passed as its number.
template <typename T>
struct FormattedAs : std::type_identity<T> {};
template <typename Kind>
struct FormattedAs<Id<Kind>> : std::type_identity<Rank> {};
template <typename T>
// NOLINTNEXTLINE(readability-redundant-typename): clang 14, which the fuzzer may use, needs it.
using FormatArgument = const typename FormattedAs<T>::type&;

// fmt::format(), with {fmt}'s implementation compiled once instead of in every caller's file.
template <typename... Arguments>
[[gnu::cold]] std::string str_format(fmt::format_string<FormatArgument<Arguments>...> format,
                                     const Arguments&... arguments) {
#if FMT_VERSION >= 100000
  const fmt::string_view text = format.get();
#else
  const fmt::string_view text = format;
#endif
  return str_vformat(text,
                     fmt::make_format_args(static_cast<FormatArgument<Arguments>>(arguments)...));
}

// "rank 3", or "ranks 0-2, 5".
std::string describe_ranks(std::span<const Rank> ranks);

// "30 s", or "0.25 s".
std::string describe(Seconds duration);

// A user's text in double quotes, with quotes and control characters escaped.
std::string quote(std::string_view text);

// A view of at most the first `max_bytes` of a text, never cut inside a UTF-8 character.
std::string_view shorten(std::string_view text, size_t max_bytes);

// Returns the text before the first `separator`, or all of it if there is none, and removes that
// and the separator from `text`.
inline std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(taken.size() < text.size() ? taken.size() + 1 : taken.size());
  return taken;
}

// The message of whatever was thrown, without a leading "plait: ".
std::string describe_cause(const std::exception_ptr& cause);

// Writes "plait: warning: ..." to standard error as one piece.
void warn(std::string_view message);

}  // namespace plait
