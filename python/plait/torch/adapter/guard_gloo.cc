// Frees ranks that are stuck in Gloo, and reports before Gloo ends one. The only state is the
// terminate handler that was installed before.

#include "guard_gloo.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <exception>

#include "guard_session.h"

namespace plait::adapter {
namespace {

std::terminate_handler next_terminate_handler = nullptr;

[[noreturn]] void explain_and_terminate() {
  static std::atomic<bool> entered{false};
  const std::shared_ptr<GuardSession> session = GuardSession::current();
  if (session && !entered.exchange(true)) {
    try {
      if (const auto report = session->guard().explain(nullptr, guard::Stage::wait)) {
        std::fprintf(stderr, "plait: %s\n", report->c_str());
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the process ends anyway.
    }
  }
  if (next_terminate_handler != nullptr) next_terminate_handler();
  std::abort();
}

}  // namespace

void explain_before_terminating() {
  next_terminate_handler = std::set_terminate(explain_and_terminate);
}

void close_gloo_connections(c10d::Backend& backend) {
  constexpr int kMostContexts = 16;
  for (int context = 0; context < kMostContexts; ++context) {
    try {
      std::vector tensors = {at::empty({1}, at::kByte)};
      backend.recvAnysource(tensors, INT32_MAX - context)->wait(Milliseconds(1));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): that is the purpose.
    }
  }
}

}  // namespace plait::adapter
