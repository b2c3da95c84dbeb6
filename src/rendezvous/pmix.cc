// Carries rank 0's BootstrapInfo through a launcher that speaks PMIx: rank 0 publishes it, and all
// ranks meet at a barrier. It also asks such a launcher for the job's size.
//
// The build needs only PMIx's header. The library is loaded at run time and may be of another major
// version, so this file uses only the functions and structs of the standard's stable ABI, and none
// of the header's macros that call into the library.
//
// The program's own MPI may use the launcher before or after Plait. So the session belongs to the
// process: a function-local static opens it once, and it ends at exit, as launchers demand. There
// is no other shared state. PMIx's calls block, so they run on a helper thread of BootstrapWaiter.

#include <dlfcn.h>
#include <pmix.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/environment.h"
#include "base/limits.h"
#include "rendezvous/rendezvous.h"

// The loaded library's function of that name, with the header's type.
#define PLAIT_PMIX_FIND(function) pmix::find<decltype(function)>(#function)
// Calls it, and throws Error if it fails.
#define PLAIT_PMIX_CALL(function, ...) \
  pmix::check(#function, PLAIT_PMIX_FIND(function)(__VA_ARGS__))

namespace plait {
namespace {
namespace pmix {

// Prefers the copy that the process has loaded, and then Open MPI's. Null if there is none.
// It is never unloaded.
void* library() {
  constexpr const char* kName = "libpmix.so.2";
  void* handle = ::dlopen(kName, RTLD_NOW | RTLD_NOLOAD);
  constexpr int kFlags = RTLD_NOW | RTLD_GLOBAL;  // Its plug-ins may need its symbols.
  const std::string_view folder = environment::variable("OMPI_LIBDIR_LOC");
  if (handle == nullptr && !folder.empty()) {
    handle = ::dlopen(str_format("{}/{}", folder, kName).c_str(), kFlags);
  }
  return handle != nullptr ? handle : ::dlopen(kName, kFlags);
}

template <typename Function>
Function* find(const char* name) {
  void* const symbol = ::dlsym(library(), name);
  if (symbol == nullptr) throw Error(str_format("cannot start the job: libpmix lacks {}", name));
  return reinterpret_cast<Function*>(symbol);
}

void check(const char* name, pmix_status_t status) {
  if (status == PMIX_SUCCESS || status == PMIX_OPERATION_SUCCEEDED) return;
  throw Error(
      str_format("cannot start the job: {} failed with {}; if no launcher has started this "
                 "process, unset PMIX_RANK",
                 name, PLAIT_PMIX_FIND(PMIx_Error_string)(status)));
}

pmix_proc_t open_session() {
  static const auto finalize = PLAIT_PMIX_FIND(PMIx_Finalize);
  pmix_proc_t process{};
  PLAIT_PMIX_CALL(PMIx_Init, &process, nullptr, 0);
  static const pid_t owner = ::getpid();  // A forked child must not end its parent's session.
  std::atexit([] {
    if (::getpid() == owner) finalize(nullptr, 0);
  });
  return process;
}

// This process as PMIx names it. The first call opens the session.
const pmix_proc_t& self() {
  static const pmix_proc_t process = open_session();
  return process;
}

// The value that `rank` has stored under `key`. If it is a string, the caller frees it.
pmix_value_t get(pmix_rank_t rank, const char* key) {
  pmix_proc_t owner = self();
  owner.rank = rank;
  pmix_value_t* allocated = nullptr;
  PLAIT_PMIX_CALL(PMIx_Get, &owner, key, nullptr, 0, &allocated);
  const pmix_value_t value = *allocated;
  std::free(allocated);
  return value;
}

// A number of ranks that the launcher has stored for the whole job.
int get_count(const char* key) {
  const pmix_value_t value = get(PMIX_RANK_WILDCARD, key);
  const uint32_t count = value.type == PMIX_UINT32 ? value.data.uint32 : 0;
  if (count >= 1 && count <= kMaxRanks) return static_cast<int>(count);
  throw Error(str_format("cannot start the job: the launcher's {} is not 1 to {}", key, kMaxRanks));
}

// A barrier of all ranks, after which each can get what the others have put.
void fence() {
  check("PMIx_Commit", PLAIT_PMIX_FIND(PMIx_Commit)());
  const pmix_info_t collect{PMIX_COLLECT_DATA, 0, {PMIX_BOOL, {.flag = true}}};
  PLAIT_PMIX_CALL(PMIx_Fence, nullptr, 0, &collect, 1);
}

}  // namespace pmix

constexpr const char* kAwaitingPmix = "the launcher's PMIx server has not answered";
constexpr const char* kAtPmixBarrier = "at the launcher's PMIx barrier";

class PmixRendezvous final : public Rendezvous {
 public:
  PmixRendezvous(BootstrapWaiter& waiter, uint64_t generation)
      : waiter_(waiter), key_(info_key(generation)) {
    waiter_.set_awaited(BootstrapWaiter::Awaited::all);
    waiter_.call(kAwaitingPmix, pmix::self);
  }

  void publish(const std::string& info) override {
    waiter_.call(kAtPmixBarrier, [key = key_, text = info]() mutable {
      pmix_value_t value{PMIX_STRING, {.string = text.data()}};
      PLAIT_PMIX_CALL(PMIx_Put, PMIX_GLOBAL, key.c_str(), &value);
      pmix::fence();
    });
  }

  std::optional<std::string> try_fetch(std::string& /*detail*/) override {
    return waiter_.call(kAtPmixBarrier, [key = key_] {
      pmix::fence();
      const pmix_value_t value = pmix::get(/*rank=*/0, key.c_str());
      if (value.type != PMIX_STRING) return std::string();
      const std::unique_ptr<char, void (*)(void*)> text(value.data.string, std::free);
      return std::string(text.get());
    });
  }

 private:
  BootstrapWaiter& waiter_;
  const std::string key_;
};

}  // namespace

std::unique_ptr<Rendezvous> pmix_rendezvous(BootstrapWaiter& waiter, uint64_t generation) {
  if (pmix::library() == nullptr) return nullptr;
  return std::make_unique<PmixRendezvous>(waiter, generation);
}

Launch ask_pmix_for_launch(BootstrapWaiter& waiter) {
  if (pmix::library() == nullptr) {
    throw ArgumentError(
        "PMIX_RANK is set, and only libpmix.so.2 can tell the job's size: add its folder to "
        "LD_LIBRARY_PATH, or set RANK and WORLD_SIZE");
  }
  return waiter.call(kAwaitingPmix, [] {
    const int size = pmix::get_count(PMIX_JOB_SIZE);
    return Launch{static_cast<Rank>(pmix::self().rank), size,
                  Launch::spread_of(pmix::get_count(PMIX_LOCAL_SIZE), size), /*managed=*/true};
  });
}

std::optional<std::string> pmix_version() {
  if (pmix::library() == nullptr) return std::nullopt;
  const std::string text = PLAIT_PMIX_FIND(PMIx_Get_version)();
  const std::string version = text.substr(std::min(text.find_first_of("0123456789"), text.size()));
  return "PMIx " + version.substr(0, version.find(' '));
}

const char* pmix_remedy() { return "add libpmix.so.2's folder to LD_LIBRARY_PATH"; }

}  // namespace plait
