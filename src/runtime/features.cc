// Reports what this build and this machine offer: the instruction set, the optional libraries and
// the CPU quota. No state.

#include "plait/features.h"

#include "base/cores.h"
#include "rendezvous/rendezvous.h"
#include "runtime/settings.h"
#include "transport/ucx/ucx_transport.h"

namespace plait {

Features features() {
  Features found;
  const Settings settings = Settings::from_environment();
  settings.check_tls();
  found.instruction_set = name(settings.isa);
  if (const auto ucx = ucx_version()) found.libraries.push_back("UCX " + *ucx);
  if (auto pmix = pmix_version()) found.libraries.push_back(std::move(*pmix));
  return found;
}

std::optional<double> detail::cpu_quota_cores() { return cpu_quota(); }

}  // namespace plait
