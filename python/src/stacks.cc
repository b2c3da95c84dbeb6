// Reads the Python stacks of this process's threads. A wait for the GIL cannot be given up, so a
// detached thread ("plait-stacks") takes it, and the caller waits for that thread with a timeout.
// The only state is an atomic that lets one such thread exist at a time.

#include "stacks.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <future>
#include <optional>
#include <sstream>
#include <thread>

#include "gil.h"
#include "texts.h"

namespace plait::python {
namespace {

using detail::Stacks;
using detail::ThreadStack;

// A thread that runs Python code hands the GIL over within 5 ms.
constexpr auto kGilTimeout = std::chrono::milliseconds(500);
constexpr size_t kMaxFrames = 1000;

// The process in which a thread is waiting for the GIL, or 0. A forked child has no such thread.
std::atomic<pid_t> reading_process{0};

// These two run no Python code, so the GIL stays with this thread and the stacks stand still.
std::string thread_name(nb::handle ident) {
  const nb::handle threading = PyDict_GetItemString(PyImport_GetModuleDict(), "threading");
  if (!threading.is_valid()) return {};
  const nb::object threads = nb::getattr(threading, "_active", nb::dict());
  const nb::handle thread = PyDict_GetItem(threads.ptr(), ident.ptr());
  return thread.is_valid() ? text_of("a thread's name", nb::getattr(thread, "_name", nb::str("")))
                           : "";
}

Stacks read_with_gil() {
  Stacks stacks;
  const nb::object current_frames = nb::module_::import_("sys").attr("_current_frames");
  for (const auto [ident, innermost] : nb::cast<nb::dict>(call_python(current_frames))) {
    ThreadStack& thread = stacks.threads.emplace_back(ThreadStack{thread_name(ident), {}});
    for (nb::object frame = nb::borrow(innermost);
         !frame.is_none() && thread.frames.size() < kMaxFrames; frame = frame.attr("f_back")) {
      const nb::object code = frame.attr("f_code");
      thread.frames.push_back({text_of("co_filename", code.attr("co_filename")),
                               PyFrame_GetLineNumber(reinterpret_cast<PyFrameObject*>(frame.ptr())),
                               text_of("co_name", code.attr("co_name"))});
    }
  }
  std::ranges::reverse(stacks.threads);  // Python lists the newest first.
  return stacks;
}

void run_reader(std::promise<Stacks> result) {
  ::pthread_setname_np(::pthread_self(), "plait-stacks");
  try {
    const WithGil held;
    try {
      result.set_value(read_with_gil());
    } catch (const std::exception&) {
      result.set_value({.note = "Python refused to list its frames."});
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the promise is broken.
  }
  reading_process = 0;
}

// Nothing if the GIL could not be had in time.
std::optional<Stacks> try_reading_with_gil() {
  const auto deadline = std::chrono::steady_clock::now() + kGilTimeout;
  std::promise<Stacks> promise;
  std::future<Stacks> result = promise.get_future();
  while (reading_process.exchange(::getpid()) == ::getpid()) {
    if (std::chrono::steady_clock::now() >= deadline) return std::nullopt;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  try {
    std::thread(run_reader, std::move(promise)).detach();
  } catch (...) {
    reading_process = 0;
    throw;
  }
  if (result.wait_until(deadline) != std::future_status::ready) return std::nullopt;
  return result.get();
}

// Runs `body` in a short-lived child process that shares this one's memory and descriptors, as in
// posix_spawn(). So a fault in `body` ends only the child. Its end sends no SIGCHLD.
template <typename Body>
void run_guarded_against_faults(Body body) {
  const auto start = [](void* argument) {
    for (const int fault : {SIGSEGV, SIGBUS}) ::signal(fault, ::_exit);
    (*static_cast<Body*>(argument))();
    return 0;
  };
  std::vector<std::byte> stack(256 << 10);
  const pid_t child =
      ::clone(start, stack.data() + stack.size(), CLONE_VM | CLONE_FILES | CLONE_VFORK, &body);
  if (child > 0) ::waitpid(child, nullptr, __WALL);
}

// What faulthandler's watchdog prints. That needs no GIL, but may read a frame that is being freed
// if the GIL's holder moves on just then. Empty from Python 3.13 on, which hides the function.
std::string dump_without_gil() {
  using Dump = const char* (*)(int, PyInterpreterState*, PyThreadState*);
  const auto dump = reinterpret_cast<Dump>(::dlsym(RTLD_DEFAULT, "_Py_DumpTracebackThreads"));
  if (PY_VERSION_HEX >= 0x030D0000 || dump == nullptr) return {};
  std::string text(1 << 20, '\0');
  const int file = ::memfd_create("plait-stacks", MFD_CLOEXEC);
  if (file < 0) return {};
  run_guarded_against_faults([&] { dump(file, PyInterpreterState_Main(), nullptr); });
  text.resize(std::max<ssize_t>(::pread(file, text.data(), text.size(), 0), 0));
  ::close(file);
  return text;
}

// Each thread is a line 'Thread 0x... (most recent call first):', and then a line
// '  File "NAME", line NUMBER in FUNCTION' for each frame. The newest thread comes first.
std::vector<ThreadStack> parse_dump(const std::string& dump) {
  constexpr std::string_view kFile = "  File \"";
  constexpr std::string_view kLine = "\", line ";
  constexpr std::string_view kFunction = " in ";
  std::vector<ThreadStack> threads;
  std::istringstream lines(dump);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("Thread ")) threads.emplace_back();
    const size_t number = line.rfind(kLine);
    const size_t function = line.find(kFunction, number);
    if (threads.empty() || !line.starts_with(kFile) || function == std::string::npos) continue;
    threads.back().frames.push_back(
        {line.substr(kFile.size(), number - kFile.size()),
         static_cast<int>(std::strtol(&line[number + kLine.size()], nullptr, 10)),
         line.substr(function + kFunction.size())});
  }
  std::erase_if(threads, [](const ThreadStack& thread) { return thread.frames.empty(); });
  std::ranges::reverse(threads);
  return threads;
}

}  // namespace

Stacks read_stacks() {
  const auto is_exiting = [] { return exiting() || Py_IsInitialized() == 0; };
  if (!is_exiting()) {
    if (std::optional<Stacks> stacks = try_reading_with_gil()) return std::move(*stacks);
  }
  if (is_exiting()) return {.note = "Python is exiting."};
  return {
      .threads = parse_dump(dump_without_gil()),
      .note = "The GIL was not free for 0.5 s: a thread probably keeps it in a call of C code."};
}

}  // namespace plait::python
