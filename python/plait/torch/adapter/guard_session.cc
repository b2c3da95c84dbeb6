// Tells the guard about PyTorch's groups, and does for it what needs PyTorch: aborting a backend
// and asking a device for its progress. A process has at most one current session.

#include "guard_session.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <pthread.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <tuple>

#include "guard_gloo.h"
#include "holder.h"
#include "interpreter.h"
#include "staging.h"

namespace plait::adapter {
namespace {

struct CurrentSession {
  Mutex mutex;
  std::shared_ptr<GuardSession> session PLAIT_GUARDED_BY(mutex);
};
// Never destroyed. A forked child gets a new one, since the session's threads are the parent's.
CurrentSession* current_session = new CurrentSession;

Seconds longest_timeout() {
  const pybind11::gil_scoped_acquire gil;
  return Seconds(
      pybind11::module_::import("plait.torch._guard").attr("longest_timeout")().cast<double>());
}

// On a GPU, DDP and FSDP call from a thread of autograd's, which runs none of the user's code. Such
// calls get the line at which the thread that starts the guard has called backward().
ContextOptions with_lines_for_backward(ContextOptions options) {
  options.call_site = [find = std::move(options.call_site), caller = PyThread_get_thread_ident()] {
    thread_local std::pair<int, std::string> known(-1, "");  // Of the last backward pass.
    std::string call_site = find();
    if (!call_site.empty() || !is_in_backward()) return call_site;
    if (const int pass = torch::autograd::get_current_graph_task_id(); pass != known.first) {
      const pybind11::gil_scoped_acquire gil;
      known = {pass, pybind11::str(
                         pybind11::module_::import("plait._core").attr("call_site_of")(caller))};
    }
    return known.second;
  };
  return options;
}

}  // namespace

bool is_in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

GuardSession::GuardSession(const ContextOptions& context, guard::Mode mode)
    : guard_(with_lines_for_backward(context), {.mode = mode,
                                                .abort = [this](uint64_t id) { abort(id); },
                                                .mark_devices = [this] { return mark_streams(); },
                                                .longest_timeout = longest_timeout}) {}

std::shared_ptr<GuardSession> GuardSession::current() {
  const ScopedLock lock(current_session->mutex);
  return current_session->session;
}

void GuardSession::make_current(std::shared_ptr<GuardSession> session) {
  [[maybe_unused]] static const int installed = [] {
    explain_before_terminating();
    return pthread_atfork(nullptr, nullptr, [] { current_session = new CurrentSession; });
  }();
  const ScopedLock lock(current_session->mutex);
  current_session->session.swap(session);
}

GuardSession::Entry GuardSession::describe(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                                           c10::DeviceType device) {
  const c10::intrusive_ptr<c10d::Backend> backend = group->getBackend(device);
  Entry entry{c10::weak_intrusive_ptr(group), {}};
  std::optional<std::tuple<std::string, std::string, std::vector<Rank>>> facts;
  {
    const pybind11::gil_scoped_acquire gil;
    facts = pybind11::module_::import("plait.torch._guard")
                .attr("describe_group")(group)
                .cast<decltype(facts)>();
  }
  if (!facts) return entry;
  auto& [id, name, members] = *facts;
  const std::string backend_name = backend->getBackendName();
  const int size = static_cast<int>(members.size());
  entry.target = {guard_.watch(id + '/' + backend_name, std::move(name), std::move(members)),
                  group->getRank(), size,
                  /*ignores_tags=*/backend_name.find("ccl") != std::string::npos};
  return entry;
}

GuardSession::Target GuardSession::target(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                                          c10::DeviceType device) {
  const Key key(group.get(), device);
  ScopedLock lock(mutex_);
  if (const auto found = entries_.find(key); found != entries_.end()) return found->second.target;
  lock.unlock();
  Entry entry = describe(group, device);
  lock.lock();
  std::erase_if(entries_, [](const auto& each) { return each.second.group.expired(); });
  return entries_.try_emplace(key, std::move(entry)).first->second.target;
}

void GuardSession::abort(uint64_t id) {
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  c10::DeviceType device{};
  {
    const ScopedLock lock(mutex_);
    for (const auto& [key, entry] : entries_) {
      if (group || !entry.target.group || guard::Guard::id_of(*entry.target.group) != id) continue;
      group = entry.group.lock();
      device = key.second;
    }
  }
  if (!group) return;
  const c10::intrusive_ptr<c10d::Backend> backend = group->getBackend(device);
  backend->abort();
  if (backend->getBackendName() == "gloo") close_gloo_connections(*backend);
}

void GuardSession::note_stream(c10::Device device) {
  const c10::Stream stream = current_stream(device);
  const ScopedLock lock(mutex_);
  if (std::ranges::find(streams_, stream) == streams_.end()) streams_.push_back(stream);
}

std::function<bool()> GuardSession::mark_streams() {
  ScopedLock lock(mutex_);
  const std::vector<c10::Stream> streams = streams_;
  lock.unlock();
  auto events = std::make_shared<std::vector<c10::Event>>();
  for (const c10::Stream& stream : streams) {
    // A thread's first use of a device would otherwise open device 0.
    c10::impl::VirtualGuardImpl(stream.device_type()).setDevice(stream.device());
    events->emplace_back(stream.device_type()).record(stream);
  }
  return [events] { return std::ranges::all_of(*events, &c10::Event::query); };
}

std::exception_ptr GuardSession::explain(const guard::RecordPtr& call, guard::Stage stage) {
  std::string cause;
  try {
    throw;
  } catch (const pybind11::error_already_set& raised) {
    const pybind11::gil_scoped_acquire gil;
    if (!raised.matches(PyExc_Exception)) return std::current_exception();  // Ctrl-C.
    cause = pybind11::str(raised.value());
  } catch (const c10::Error& error) {
    cause = error.what_without_backtrace();
  } catch (const std::exception& error) {
    cause = error.what();
  }
  const WithoutGil unlocked;
  const auto report = raising([&] { return guard_.explain(call, stage); });
  if (!report) return std::current_exception();
  // Those are Gloo's words for close_gloo_connections(), and there was no timeout.
  if (cause.find("timeout caused pair closure") != std::string::npos) {
    return backend_error("plait: " + *report);
  }
  return backend_error(c10::str("plait: ", *report, "\n  the backend's own error: ", cause));
}

}  // namespace plait::adapter
