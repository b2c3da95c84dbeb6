#include "plait/features.h"

#include "runtime/routes/route.h"
#include "runtime/settings.h"
#include "transport/ucx/ucx_transport.h"

namespace plait {

Features features() {
  Features found;
  const Settings settings = Settings::from_environment();
  found.instruction_set = name(settings.isa);
  if (const auto ucx = ucx_version()) found.libraries.push_back("UCX " + *ucx);
  if (auto pmix = pmix_version()) {
    found.libraries.push_back(std::move(*pmix));
  }
  return found;
}

}  // namespace plait
