// Picks the user's frame among those of the calling thread. The state is a FrameCache, and two
// atomics that keep threads off their frames once the interpreter exits.

#include "call_site.h"

#include <array>
#include <atomic>
#include <charconv>
#include <chrono>
#include <optional>
#include <thread>

#include "frame_cache.h"
#include "gil.h"
#include "texts.h"

namespace plait::python {
namespace {

constinit FrameCache frame_cache;
std::atomic<int> frame_readers{0};
std::atomic<bool> frames_may_be_freed{false};

class FrameReader {
 public:
  FrameReader() { ++frame_readers; }
  FrameReader(const FrameReader&) = delete;
  FrameReader& operator=(const FrameReader&) = delete;
  ~FrameReader() { --frame_readers; }
};

// `gil` is taken if need be, and then kept: the next frames are probably new too.
FrameInfo inspect(const Frame& frame, std::optional<WithGil>& gil) {
  constexpr bool kCached = PLAIT_FRAMES_NEED_GIL == 0;  // The GIL may not keep writers apart.
  if (const auto known = kCached ? frame_cache.find(frame) : std::nullopt) return *known;
  if (!gil) gil.emplace();
  const FrameInfo info{PyCode_Addr2Line(frame.code, frame.offset), origin_of(frame)};
  if (kCached) frame_cache.insert(frame, info);
  return info;
}

std::string file_and_line(const PyCodeObject& code, int line) {
  std::array<char, 12> suffix{':'};
  char* const end = std::to_chars(suffix.data() + 1, suffix.data() + suffix.size(), line).ptr;
  std::string text;
  text.reserve(PyUnicode_GET_LENGTH(code.co_filename) + suffix.size());
  append_utf8(text, code.co_filename);
  text.append(suffix.data(), end);
  return text;
}

std::string call_site_in(PyThreadState* thread) {
  std::optional<WithGil> gil;
  if (PLAIT_FRAMES_NEED_GIL != 0) gil.emplace();
  const PyCodeObject* installed_code = nullptr;
  int installed_line = 0;
  for (Frame frame = innermost_frame(thread); frame.handle != nullptr; frame = caller_of(frame)) {
    const auto [line, origin] = inspect(frame, gil);
    if (origin == CodeOrigin::user) return file_and_line(*frame.code, line);
    if (origin == CodeOrigin::installed && installed_code == nullptr) {
      installed_code = frame.code;
      installed_line = line;
    }
  }
  return installed_code == nullptr ? std::string() : file_and_line(*installed_code, installed_line);
}

}  // namespace

std::string find_call_site() {
  const FrameReader reader;
  if (frames_may_be_freed.load() || Py_IsInitialized() == 0) return {};
  PyThreadState* const thread = PyGILState_GetThisThreadState();
  return thread != nullptr ? call_site_in(thread) : std::string();
}

std::string find_call_site_of(uint64_t thread_id) {
  PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  while (thread != nullptr && thread->thread_id != thread_id) thread = PyThreadState_Next(thread);
  return thread != nullptr ? call_site_in(thread) : std::string();
}

void stop_finding_call_sites() {
  frames_may_be_freed.store(true);
  // The wait has a bound, since a forked child may have inherited the count of another thread.
  for (int waited_ms = 0; waited_ms < 1000 && frame_readers.load() != 0; ++waited_ms) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace plait::python
