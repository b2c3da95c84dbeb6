// The Python module through which plait/torch/_backend.py creates backends. It uses PyTorch's
// pybind11, where c10d's classes are registered. No state.

#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <torch/csrc/distributed/c10d/comm.hpp>

#include "backend.h"

// As in <torch/csrc/utils/pybind.h>, which would add seconds to the build.
PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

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

}  // namespace

PYBIND11_MODULE(plait_torch_adapter, module) {
  pybind11::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "PlaitBackend")
      .def("_average_compressed", &average_compressed,
           pybind11::call_guard<pybind11::gil_scoped_release>())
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
}

}  // namespace plait::adapter
