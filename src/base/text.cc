// Formats ranks, durations, quoted texts and exceptions for messages. Prints warnings. No state.

#include "base/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <vector>

namespace plait {

std::string str_vformat(fmt::string_view format, fmt::format_args arguments) {
  return fmt::vformat(format, arguments);
}

std::string describe_ranks(std::span<const Rank> ranks) {
  std::vector<Rank> sorted(ranks.begin(), ranks.end());
  std::ranges::sort(sorted);
  std::string text = sorted.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0; first < sorted.size();) {
    size_t last = first;
    while (last + 1 < sorted.size() && sorted[last + 1] == sorted[last] + 1) ++last;
    text += str_format("{}{}", first > 0 ? ", " : "", sorted[first]);
    if (last > first) text += str_format("-{}", sorted[last]);
    first = last + 1;
  }
  return text;
}

std::string describe(Seconds duration) {
  const double scale = duration.count() < 1 ? 1000 : 10;
  return str_format("{:g} s", std::round(duration.count() * scale) / scale);
}

std::string quote(std::string_view text) {
  std::string quoted = "\"";
  for (const char character : text) {
    const auto code = static_cast<unsigned char>(character);
    if (code < 0x20 || code == 0x7f) {
      quoted += str_format("\\x{:02x}", code);
      continue;
    }
    if (character == '"' || character == '\\') quoted += '\\';
    quoted += character;
  }
  return quoted + '"';
}

std::string_view shorten(std::string_view text, size_t max_bytes) {
  if (text.size() <= max_bytes) return text;
  while (max_bytes > 0 && (text[max_bytes] & 0xC0) == 0x80) --max_bytes;
  return text.substr(0, max_bytes);
}

std::string describe_cause(const std::exception_ptr& cause) {
  constexpr std::string_view kPrefix = "plait: ";
  try {
    if (cause) std::rethrow_exception(cause);
    return "no cause was given";
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    return std::string(text.substr(text.starts_with(kPrefix) ? kPrefix.size() : 0));
  } catch (const std::string& text) {
    return text;
  } catch (const char* text) {
    return text == nullptr ? "a null pointer" : text;
  } catch (...) {
    return "an exception that is not a std::exception";
  }
}

void warn(std::string_view message) {
  const std::string line = str_format("plait: warning: {}\n", message);
  (void)std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace plait
