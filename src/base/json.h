#pragma once

#include <string>
#include <string_view>

// For writing JSON. No state. Callers put the result into a format string, and build no
// nlohmann::json array or object: the destructor of one allocates, and so aborts the process when
// memory is short.

namespace plait {

// The text as a JSON string, in quotes. Bytes that are not UTF-8 become U+FFFD.
std::string json_string(std::string_view text);

}  // namespace plait
