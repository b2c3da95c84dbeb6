// Reads and writes the line in which rank 0 publishes its addresses and the job's token:
// "plait1/TOKEN/SOCKET/ENDPOINT/now", or ".../later". No state.

#include "rendezvous/bootstrap_info.h"

#include "base/text.h"
#include "plait/error.h"

namespace plait {

constexpr std::string_view kInfoPrefix = "plait1";

std::optional<BootstrapInfo> BootstrapInfo::parse(std::string_view text) {
  if (text.size() > kMaxBytes || take_until(text, '/') != kInfoPrefix) return std::nullopt;
  BootstrapInfo info;
  info.token = take_until(text, '/');
  info.socket_name = take_until(text, '/');
  const std::string_view endpoint = take_until(text, '/');
  if (info.token.empty() || (text != "now" && text != "later")) return std::nullopt;
  info.listens_later = text == "later";
  try {
    if (!endpoint.empty()) info.endpoint = Endpoint::parse(endpoint);
  } catch (const Error&) {
    return std::nullopt;
  }
  return info;
}

std::string BootstrapInfo::text() const {
  return str_format("{}/{}/{}/{}/{}", kInfoPrefix, token, socket_name,
                    endpoint ? endpoint->text() : "", listens_later ? "later" : "now");
}

}  // namespace plait
