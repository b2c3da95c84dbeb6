// The extension module plait._core: its entry point, and the bindings of Context. Its only state is
// `adapter_check`, an atomic pointer that is set once, with the GIL.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <atomic>

#include "arguments.h"
#include "arrays.h"
#include "bindings.h"
#include "call_site.h"
#include "code_origin.h"
#include "errors.h"
#include "plait/error.h"
#include "plait/features.h"
#include "stacks.h"

namespace plait::python {
namespace {

// The PyTorch adapter may share a context with this module. Each has its own way to raise a signal
// handler's exception. So every context gets a check that dispatches to whichever of the two the
// current thread entered the library through.
using InterruptCheck = std::function<void()>;
std::atomic<const InterruptCheck*> adapter_check{nullptr};  // Set once, and never released.

void set_hooks(ContextOptions& options) {
  options.check_interrupt = [] {
    const InterruptCheck* const other = called_from_python() ? nullptr : adapter_check.load();
    other != nullptr ? (*other)() : run_signal_handlers();
  };
  options.call_site = find_call_site;
}

void prepare_call_sites() {
  locate_standard_library();
  nb::module_::import_("atexit").attr("register")(
      nb::cpp_function(stop_finding_call_sites, ReleaseGil()));
}

template <typename T>
T& content_of(nb::handle capsule, const char* name) {
  void* const content = PyCapsule_GetPointer(capsule.ptr(), name);
  if (content == nullptr) throw nb::python_error();
  return *static_cast<T*>(content);
}

void set_share(ContextOptions& options, const PyGroup* share) {
  if (share != nullptr) options.share = **share;
}

void complete_options(nb::handle capsule, const PyGroup* share) {
  auto& options = content_of<ContextOptions>(capsule, "plait.ContextOptions");
  if (adapter_check.load() == nullptr) adapter_check = new InterruptCheck(options.check_interrupt);
  set_hooks(options);
  set_share(options, share);
}

std::string call_broadcast(nb::handle broadcast, const std::string& text) {
  return with_gil([&] {
    const nb::object answer = call_python(broadcast, nb::cast(text));
    if (nb::isinstance<nb::str>(answer)) return nb::cast<std::string>(answer);
    throw ArgumentError(std::string("broadcast must return the string that rank 0 passed, not ") +
                        Py_TYPE(answer.ptr())->tp_name);
  });
}

PyContext construct(ContextOptions& options) {
  set_hooks(options);
  return PyContext(without_gil([&] { return Context(std::move(options)); }));
}

// The next two functions only borrow `broadcast` and `store`: just Context's constructor uses them.
PyContext open_context(nb::handle rank, nb::handle size, nb::handle timeout, nb::handle broadcast,
                       const PyGroup* share, nb::handle join, nb::handle join_only) {
  Arguments arguments;
  ContextOptions options;
  if (!rank.is_none()) options.rank = arguments.rank("rank", rank);
  if (!size.is_none()) options.size = arguments.rank("size", size);
  options.timeout = arguments.timeout(timeout);
  if (!broadcast.is_none()) {
    if (PyCallable_Check(broadcast.ptr()) == 0) arguments.refuse("broadcast must be callable");
    options.broadcast = [=](const std::string& text) { return call_broadcast(broadcast, text); };
  }
  if (!join.is_none()) options.join = arguments.text("join", join);
  if (!join_only.is_none()) options.join_only = arguments.flag("join_only", join_only);
  arguments.throw_if_refused();
  set_share(options, share);
  return construct(options);
}

PyContext open_with_store(Rank rank, int size, double timeout, nb::handle store,
                          const std::string& purpose, const PyGroup* share) {
  const auto set = [=](const std::string& key, const std::string& value) {
    with_gil([&] { call_python(nb::getattr(store, "set"), nb::cast(key), nb::cast(value)); });
  };
  const auto find = [=](const std::string& key) {
    return with_gil([&] {
      const nb::object value = call_python(nb::getattr(store, "find"), nb::cast(key));
      return nb::cast<std::optional<std::string>>(value);
    });
  };
  ContextOptions options{
      .rank = rank, .size = size, .timeout = Seconds(timeout), .store = {set, find, purpose}};
  set_share(options, share);
  return construct(options);
}

PyContext within(const PyGroup& group, const std::string& name, double timeout) {
  return PyContext(without_gil([&] { return Context::within(*group, {name, Seconds(timeout)}); }));
}

nb::object empty_bytes(const PyContext& self, int64_t size_bytes) {
  return export_bytes(without_gil([&] { return self->empty({size_bytes}, DataType::uint8); }));
}

template <void (Context::*method)(std::optional<Seconds>) const>
void sync(const PyContext& self, nb::handle timeout) {
  const std::optional<Seconds> limit = checked_timeout(timeout);
  without_gil([&] { ((*self).*method)(limit); });
}

void bind_context(nb::module_& module) {
  module.def("default_timeout", [] { return default_timeout().count(); });
  module.def("complete_options", complete_options, nb::arg("capsule"), any("share"));
  module.def(
      "group_in",
      [](nb::handle capsule) { return PyGroup(content_of<const Group>(capsule, "plait.Group")); },
      nb::arg("capsule"));
  module.def(
      "capsule_of", [](const PyGroup& group) { return nb::capsule(&*group, "plait.Group"); },
      nb::arg("group"), "It points into `group`, which must outlive it.");
  nb::class_<PyContext>(module, "Context", "The native half of plait.Context.")
      .def_static("open", open_context, any("rank"), any("size"), any("timeout"), any("broadcast"),
                  any("share") = nb::none(), any("join") = nb::none(),
                  any("join_only") = nb::none())
      .def_static("open_with_store", open_with_store, nb::arg("rank"), nb::arg("size"),
                  nb::arg("timeout"), nb::arg("store"), nb::arg("purpose"), any("share"))
      .def_static("within", within, nb::arg("group"), nb::arg("name"), nb::arg("timeout"))
      .def("world", [](const PyContext& self) { return PyGroup(self->world()); })
      .def("joined", [](const PyContext& self) { return self->joined(); })
      .def("leader_ip", [](const PyContext& self) { return self->leader_ip(); })
      .def("empty_bytes", empty_bytes, nb::arg("size_bytes"))
      .def("rank_sync", sync<&Context::rank_sync>, any("timeout"))
      .def("cluster_sync", sync<&Context::cluster_sync>, any("timeout"))
      .def("close", [](const PyContext& self) { self->close(); }, ReleaseGil());
}

}  // namespace
}  // namespace plait::python

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro declares the parameter.
NB_MODULE(_core, module) {
  using namespace plait::python;
  // Daemon threads rightly hold groups and work when the interpreter exits.
  nb::set_leak_warnings(false);
  register_errors();
  prepare_call_sites();
  plait::detail::set_stack_reader(read_stacks);
  module.attr("__version__") = plait::version();
  module.def("begin_exit", begin_exit);
  module.def("call_site_of", find_call_site_of, nb::arg("thread_id"));
  module.def("cpu_quota", plait::detail::cpu_quota_cores);
  module.def("features", [] {
    const plait::Features found = plait::features();
    return std::pair(found.instruction_set, found.libraries);
  });
  bind_work(module);
  bind_group(module);
  bind_ps(module);
  bind_ps_keys(module);
  bind_pipeline(module);
  bind_context(module);
  bind_pool(module);
  bind_engine(module);
  bind_controller(module);
}
