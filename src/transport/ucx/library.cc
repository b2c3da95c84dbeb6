// Loads libucp with dlopen() and looks up the functions that Plait uses. The only state is a
// function-local static, which is initialised once and then immutable.

#include "transport/ucx/library.h"

#include <dlfcn.h>

#include <array>
#include <csignal>

#include "base/text.h"
#include "plait/error.h"

namespace plait::ucx {
namespace {

constexpr unsigned kOldestMinorVersion = 13;

// Loading UCX installs signal handlers. They would replace the program's own, and keep a rank alive
// after SIGHUP, so the earlier ones are restored.
void* open_keeping_signals(const char* file) {
  constexpr std::array kSignals = {SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE};
  std::array<struct sigaction, kSignals.size()> actions{};
  for (size_t i = 0; i < kSignals.size(); ++i) ::sigaction(kSignals[i], nullptr, &actions[i]);
  void* const handle = ::dlopen(file, RTLD_NOW | RTLD_LOCAL);
  for (size_t i = 0; i < kSignals.size(); ++i) ::sigaction(kSignals[i], &actions[i], nullptr);
  return handle;
}

template <typename Function>
void find(void* handle, const char* name, Function& function) {
  function = reinterpret_cast<Function>(::dlsym(handle, name));
  if (function == nullptr) throw Error(str_format("the installed UCX has no {}", name));
}

Library load() {
  void* const handle = open_keeping_signals("libucp.so.0");
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the text for each thread.
  if (handle == nullptr) throw Error(str_format("cannot load UCX: {}", ::dlerror()));
  Library library;
#define PLAIT_FIND(function) find(handle, #function, library.function);
  PLAIT_UCX_FUNCTIONS(PLAIT_FIND)
#undef PLAIT_FIND
  unsigned major = 0;
  unsigned release = 0;
  library.ucp_get_version(&major, &library.minor_version, &release);
  if (major != 1 || library.minor_version < kOldestMinorVersion) {
    throw Error(str_format("the installed UCX is {}, but 1.{} or newer is needed",
                           library.ucp_get_version_string(), kOldestMinorVersion));
  }
  return library;
}

}  // namespace

const Library& Library::get() {
  static const Library library = load();
  return library;
}

}  // namespace plait::ucx
