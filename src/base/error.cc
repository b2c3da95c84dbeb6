// The constructor of Error, the base of all exceptions that Plait throws. An Error is immutable.

#include "plait/error.h"

#include <utility>

namespace plait {

Error::Error(const std::string& message, std::vector<Rank> ranks)
    : std::runtime_error("plait: " + message),
      ranks_(std::make_shared<const std::vector<Rank>>(std::move(ranks))) {}

}  // namespace plait
