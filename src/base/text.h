#pragma once

#include <exception>
#include <locale>
#include <span>
#include <sstream>
#include <string>
#include <string_view>

#include "plait/types.h"

namespace plait {

// Numbers are written alike in every locale, since other processes and tools parse them.
template <typename... Pieces>
[[gnu::cold, gnu::noinline]] std::string concat(const Pieces&... pieces) {
  std::ostringstream text;
  text.exceptions(std::ios::badbit);  // Or bad_alloc would only cut the text short.
  text.imbue(std::locale::classic());
  (text << ... << pieces);
  return text.str();
}

// "rank 3", or "ranks 0-2, 5".
std::string describe_ranks(std::span<const Rank> ranks);

// "30 s", or "0.25 s".
std::string describe(Seconds duration);

// A user's text in double quotes, with quotes and control characters escaped.
std::string quote(std::string_view text);

// A JSON string. Bytes that are not UTF-8 become U+FFFD.
std::string json_text(std::string_view text);

// At most `max_bytes` of a text, never cut inside a UTF-8 character.
std::string_view shorten(std::string_view text, size_t max_bytes);

// The message of whatever was thrown, without a leading "plait: ".
std::string describe_cause(const std::exception_ptr& cause);

// Writes "plait: warning: ..." to standard error as one piece.
void warn(std::string_view message);

}  // namespace plait
