// Escapes text with nlohmann/json, whose header is slow to compile and so stays out of ours.
// No state.

#include "base/json.h"

#include <nlohmann/json.hpp>

namespace plait {

std::string json_string(std::string_view text) {
  return nlohmann::json(text).dump(/*indent=*/-1, ' ', /*ensure_ascii=*/false,
                                   nlohmann::json::error_handler_t::replace);
}

}  // namespace plait
