// The Python module through which plait/torch/ creates backends and starts the guard. It uses
// PyTorch's pybind11, where c10d's classes are registered. No state.

#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <torch/csrc/distributed/c10d/comm.hpp>

#include "backend.h"
#include "guard_kernels.h"
#include "guard_session.h"
#include "holder.h"
#include "interpreter.h"
#include "rendezvous.h"

namespace plait::adapter {
namespace {

using Request = c10d::DistributedBackendOptions;

Backend::Identity identity_for(const std::string& name, const Request& request) {
  const std::vector<int64_t>& ranks = request.global_ranks_in_group;
  return {name,
          {ranks.begin(), ranks.end()},
          std::chrono::round<Milliseconds>(Seconds(request.timeout)),
          request.store};
}

c10::intrusive_ptr<Backend> create(const std::string& name, const Request& request, bool connect) {
  auto backend = c10::make_intrusive<Backend>(identity_for(name, request), request.group_rank,
                                              request.group_size);
  if (connect) backend->connect();
  return backend;
}

c10::intrusive_ptr<Backend> create_subgroup(Backend& world, const std::string& name,
                                            const Request& request) {
  const std::vector<int64_t>& ranks = request.global_ranks_in_group;
  return world.subgroup({ranks.begin(), ranks.end()}, request.group_id,
                        identity_for(name, request));
}

WorkPtr average_compressed(Backend& backend, c10d::GradBucket& bucket, const std::string& compress,
                           const std::string& key) {
  return backend.average_compressed(bucket.getBuffer(), compress, key);
}

// The capsule points into the backend, so plait._core copies the group out of it at once.
pybind11::object group_to_share(const Backend& backend) {
  const Group* const group = backend.group_to_share();
  if (group == nullptr) return pybind11::none();
  return pybind11::capsule(group, "plait.Group");
}

void connect_within(Backend& backend, const pybind11::capsule& group) {
  backend.connect_within(*group.get_pointer<const Group>());
}

// The ranks meet through `store`, or else through `broadcast`.
void start_guard(const std::string& mode, Rank rank, int size, double timeout, c10d::Store* store,
                 std::function<std::string(const std::string&)> broadcast) {
  using enum guard::Mode;
  const WithoutGil unlocked;
  ContextOptions options = context_options(rank, size);
  options.timeout = std::min(Seconds(timeout), default_timeout());
  options.broadcast = std::move(broadcast);
  if (store != nullptr) options.store = key_value_store(*store);
  options.store.purpose = "start the guard, which every rank must ask for";
  GuardSession::make_current(std::make_shared<GuardSession>(options, mode == "warn"     ? warn
                                                                     : mode == "strict" ? strict
                                                                                        : stop));
}

void verify_calls() {
  const WithoutGil unlocked;
  if (const std::shared_ptr<GuardSession> session = GuardSession::current()) {
    GuardSession::raising([&] { session->guard().verify(); });
  }
}

void await_aborts() {
  const WithoutGil unlocked;
  if (const std::shared_ptr<GuardSession> session = GuardSession::current()) {
    GuardSession::raising([&] { session->guard().await_aborts(); });
  }
}

std::optional<std::string> stop_guard() {
  const WithoutGil unlocked;
  const std::shared_ptr<GuardSession> session = GuardSession::current();
  GuardSession::make_current(nullptr);
  return session ? session->guard().close() : std::nullopt;
}

}  // namespace

PYBIND11_MODULE(plait_torch_adapter, module) {
  pybind11::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "PlaitBackend")
      .def("_average_compressed", &average_compressed,
           pybind11::call_guard<pybind11::gil_scoped_release>())
      .def("_connect_within", &connect_within)
      .def("_force_shrink", &Backend::force_shrink)
      .def("_failed_ranks", &Backend::failed_ranks)
      .def("_ranks_in_error", &Backend::ranks_in_error)
      .def("_global_ranks", &Backend::global_ranks)
      .def("_group_to_share", &group_to_share)
      .def("_set_recorded", &Backend::set_recorded)
      .def("_set_default_timeout", &Backend::setTimeout)  // As on Gloo's class.
      .def_property_readonly("options", &Backend::options)
      // With a bound device, PyTorch calls this on ranks outside a new group, as NCCL needs.
      .def("perform_nocolor_split", [](const Backend&, const pybind11::object&) {});
  module.def("create", &create);
  module.def("create_subgroup", &create_subgroup);
  module.def("close_all", &SharedContext::close_all);
  module.def("install_guard_kernels", &install_guard_kernels);
  module.def("begin_batch", &begin_batch);
  module.def("end_batch", &end_batch);
  module.def("suspend_guard", &suspend_guard);
  module.def("start_guard", &start_guard);
  module.def("verify_calls", &verify_calls);
  module.def("await_aborts", &await_aborts);
  module.def("stop_guard", &stop_guard);
}

}  // namespace plait::adapter
