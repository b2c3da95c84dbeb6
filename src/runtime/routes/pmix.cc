// The route through a PMIx launcher: rank 0 publishes the ticket, and all meet at a barrier.
//
// The program's own MPI may use the launcher before or after. So the session with it belongs to the
// process, and ends only at exit, as launchers demand. All of the library's calls block.

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <utility>

#include "base/failure.h"
#include "cluster/protocol.h"
#include "runtime/environment.h"
#include "runtime/routes/route.h"

namespace plait {
namespace {

// The part of the PMIx standard's binary interface that is used, so that no header is needed.
namespace pmix {

constexpr uint16_t kBool = 1;
constexpr uint16_t kString = 3;
constexpr uint16_t kUint32 = 14;
constexpr uint32_t kAllRanks = 0xfffffffe;
constexpr uint8_t kGlobalScope = 3;
constexpr int kDoneAtOnce = -157;

struct Process {
  std::array<char, 256> space{};
  uint32_t rank = 0;
};
struct Value {
  uint16_t type = 0;
  union {
    std::array<void*, 3> largest{};
    bool flag;
    uint32_t number;
    char* text;
  };
};
struct Info {
  std::array<char, 512> key{};
  uint32_t flags = 0;
  Value value;
};

constexpr Info* kNoInfo = nullptr;

// Stays loaded. Null if there is none.
void* library() {
  constexpr const char* kName = "libpmix.so.2";
  void* handle = ::dlopen(kName, RTLD_NOW | RTLD_NOLOAD);
  // Its plug-ins may need its symbols.
  constexpr int kFlags = RTLD_NOW | RTLD_GLOBAL;
  const std::string_view folder = environment::variable("OMPI_LIBDIR_LOC");
  if (handle == nullptr && !folder.empty()) {
    handle = ::dlopen(concat(folder, '/', kName).c_str(), kFlags);
  }
  return handle != nullptr ? handle : ::dlopen(kName, kFlags);
}

template <typename Function>
Function* find(const char* name) {
  void* const symbol = ::dlsym(library(), name);
  if (symbol == nullptr) throw Error(concat("cannot start the job: libpmix lacks ", name));
  return reinterpret_cast<Function*>(symbol);
}

template <typename... Arguments>
void call(const char* name, Arguments... arguments) {
  const int status = find<int(Arguments...)>(name)(arguments...);
  if (status == 0 || status == kDoneAtOnce) return;
  throw Error(concat("cannot start the job: ", name, " failed with ",
                     find<const char*(int)>("PMIx_Error_string")(status),
                     "; if no launcher has started this process, unset PMIX_RANK"));
}

Process open_session() {
  static const auto finalize = find<int(Info*, size_t)>("PMIx_Finalize");
  Process process;
  call("PMIx_Init", &process, kNoInfo, size_t{0});
  static const pid_t owner = ::getpid();
  std::atexit([] {
    if (::getpid() == owner) finalize(nullptr, 0);
  });
  return process;
}

// Opens the session, if need be.
const Process& self() {
  static const Process process = open_session();
  return process;
}

// The caller frees a text.
Value get(uint32_t rank, const char* key) {
  const Process owner{self().space, rank};
  Value* allocated = nullptr;
  call("PMIx_Get", &owner, key, kNoInfo, size_t{0}, &allocated);
  const Value value = *allocated;
  std::free(allocated);
  return value;
}

int get_count(const char* key) {
  const Value value = get(kAllRanks, key);
  if (value.type == kUint32 && value.number >= 1 && value.number <= kMaxRanks) {
    return static_cast<int>(value.number);
  }
  throw Error(concat("cannot start the job: the launcher's ", key, " is not 1 to ", kMaxRanks));
}

// Makes what has been put known to all.
void fence() {
  call("PMIx_Commit");
  Info collect;
  std::string_view("pmix.collect").copy(collect.key.data(), collect.key.size());
  collect.value.type = kBool;
  collect.value.flag = true;
  call("PMIx_Fence", static_cast<Process*>(nullptr), size_t{0}, &collect, size_t{1});
}

}  // namespace pmix

constexpr const char* kAwaitingPmix = "the launcher's PMIx server has not answered";

class PmixRoute final : public Route {
 public:
  PmixRoute(Vigil& vigil, uint64_t round) : vigil_(vigil), key_(ticket_key(round)) {
    vigil_.await_all();
    vigil_.call(kAwaitingPmix, pmix::self);
  }

  void offer(const std::string& ticket) override {
    vigil_.call(kAtBarrier, [key = key_, text = ticket]() mutable {
      pmix::Value value;
      value.type = pmix::kString;
      value.text = text.data();
      pmix::call("PMIx_Put", pmix::kGlobalScope, key.c_str(), &value);
      pmix::fence();
    });
  }

  std::string fetch() override {
    return vigil_.call(kAtBarrier, [key = key_] {
      pmix::fence();
      const pmix::Value value = pmix::get(0, key.c_str());
      if (value.type != pmix::kString) return std::string();
      const std::unique_ptr<char, void (*)(void*)> text(value.text, std::free);
      return std::string(text.get());
    });
  }

 private:
  static constexpr const char* kAtBarrier = "at the launcher's PMIx barrier";

  Vigil& vigil_;
  const std::string key_;
};

}  // namespace

std::unique_ptr<Route> pmix_route(Vigil& vigil, uint64_t round) {
  return pmix::library() == nullptr ? nullptr : std::make_unique<PmixRoute>(vigil, round);
}

Launch ask_pmix_for_launch(Vigil& vigil) {
  // Without a namespace the library would make this process a job of its own.
  if (environment::variable("PMIX_NAMESPACE").empty()) {
    throw ArgumentError(
        "PMIX_RANK is set, but PMIX_NAMESPACE is not, so the job's size is unknown: set RANK and "
        "WORLD_SIZE, or unset PMIX_RANK for a world of one");
  }
  if (pmix::library() == nullptr) {
    throw ArgumentError(
        "PMIX_RANK is set, and only libpmix.so.2 can tell the job's size: add its folder to "
        "LD_LIBRARY_PATH, or set RANK and WORLD_SIZE");
  }
  return vigil.call(kAwaitingPmix, [] {
    const int size = pmix::get_count("pmix.job.size");
    return Launch{static_cast<Rank>(pmix::self().rank), size,
                  Launch::spread_of(pmix::get_count("pmix.local.size"), size), true};
  });
}

std::optional<std::string> pmix_version() {
  if (pmix::library() == nullptr) return std::nullopt;
  const std::string text = pmix::find<const char*()>("PMIx_Get_version")();
  const std::string version = text.substr(std::min(text.find_first_of("0123456789"), text.size()));
  return "PMIx " + version.substr(0, version.find(' '));
}

}  // namespace plait
