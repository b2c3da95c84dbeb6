// Binds plait.Group's properties and its life cycle: subgroup, split, shrink, grow, abort and
// close. collectives.cc binds its calls. No state of its own.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "bindings.h"
#include "errors.h"

namespace plait::python {
namespace {

void set_timeout(const PyGroup& self, nb::handle timeout) {
  Arguments arguments;
  const Seconds limit = arguments.seconds("timeout", timeout);
  arguments.throw_if_refused();
  without_gil([&] { self->set_timeout(limit); });
}

PyGroup subgroup(const PyGroup& self, nb::handle ranks, nb::handle name, nb::handle timeout) {
  Arguments arguments;
  const std::vector<Rank> members = arguments.ranks("ranks", ranks);
  const GroupOptions options = arguments.group_options(name, timeout);
  arguments.throw_if_refused();
  return PyGroup(without_gil([&] { return self->subgroup(members, options); }));
}

nb::object split(const PyGroup& self, nb::handle color, nb::handle order, nb::handle name,
                 nb::handle timeout) {
  Arguments arguments;
  std::optional<int64_t> my_color;
  if (!color.is_none()) my_color = arguments.integer("split's color", color);
  const int64_t my_order = arguments.integer("split's order", order);
  const GroupOptions options = arguments.group_options(name, timeout);
  std::optional<Group> group = without_gil([&] {
    // A split is a collective, so the peers must learn of a wrong argument. This barrier carries
    // the refusal in the split's place, and throws.
    if (arguments.refused()) self->barrier(arguments.options());
    return self->split(my_color, my_order, options);
  });
  return group ? nb::cast(PyGroup(*std::exchange(group, std::nullopt))) : nb::none();
}

PyGroup shrink(const PyGroup& self, nb::handle exclude, nb::handle name, nb::handle timeout,
               nb::handle force, nb::handle exclude_late) {
  Arguments arguments;
  const std::vector<Rank> excluded = arguments.ranks("exclude", exclude);
  GroupOptions options = arguments.group_options(name, timeout);
  options.force = arguments.flag("force", force);
  options.exclude_late = arguments.flag("exclude_late", exclude_late);
  arguments.throw_if_refused();
  return PyGroup(without_gil([&] { return self->shrink(excluded, options); }));
}

PyGroup grow(const PyGroup& self, nb::handle name, nb::handle timeout, nb::handle exclude_late) {
  Arguments arguments;
  GroupOptions options = arguments.group_options(name, timeout);
  options.exclude_late = arguments.flag("exclude_late", exclude_late);
  arguments.throw_if_refused();
  return PyGroup(without_gil([&] { return self->grow(options); }));
}

PyGroup rejoin(const PyGroup& self, nb::handle timeout) {
  const std::optional<Seconds> limit = checked_timeout(timeout);
  return PyGroup(without_gil([&] { return self->rejoin(limit); }));
}

std::string describe_group(const PyGroup& self) {
  return "<plait.Group \"" + self->name() + "\": rank " + std::to_string(self->rank()) + " of " +
         std::to_string(self->size()) + ">";
}

void bind_state(nb::class_<PyGroup>& group) {
  group.def("__repr__", describe_group)
      .def("_require_agreement",
           [](const PyGroup& self, const std::string& subject, const std::string& opinion,
              const std::string& attachment) {
             return without_gil(
                 [&] { return detail::require_agreement(*self, subject, opinion, attachment); });
           })
      .def_prop_ro(
          "rank", [](const PyGroup& self) { return self->rank(); },
          "This process's index in the group, from 0.")
      .def_prop_ro(
          "size", [](const PyGroup& self) { return self->size(); }, "The number of members.")
      .def_prop_ro(
          "name", [](const PyGroup& self) { return self->name(); }, "The name that messages use.")
      .def_prop_ro(
          "members", [](const PyGroup& self) { return self->members(); },
          "Each member's rank in the world. Messages name ranks by these.")
      .def_prop_rw(
          "timeout",
          [](const PyGroup& self) { return without_gil([&] { return self->timeout().count(); }); },
          set_timeout, nb::for_setter(any("timeout")),
          "The seconds that a call may take unless it is given its own timeout.")
      .def_prop_ro(
          "sequence_number",
          [](const PyGroup& self) { return without_gil([&] { return self->sequence_number(); }); },
          "How many collectives without a key this rank has issued.")
      .def_prop_ro(
          "key_resolutions",
          [](const PyGroup& self) { return without_gil([&] { return self->key_resolutions(); }); },
          "How often a key was resolved because it was new, had changed or had left the cache.")
      .def_prop_ro(
          "takes_newcomers", [](const PyGroup& self) { return self->takes_newcomers(); },
          "Whether the job was started with `join` or PLAIT_JOIN, so that it can grow().")
      .def_prop_ro(
          "waiting", [](const PyGroup& self) { return self->waiting(); },
          "How many newcomers wait at this member. Other members may see other numbers.")
      .def(
          "error",
          [](const PyGroup& self) { return to_python(without_gil([&] { return self->error(); })); },
          "Returns the error that broke the group, or None.")
      .def(
          "failed_ranks",
          [](const PyGroup& self) { return without_gil([&] { return self->failed_ranks(); }); },
          R"(Returns the members that have died, are unreachable or have caused a failure in any group.

They are ranks of this group. Those that only gave up because of them are not listed. It does not
wait: all survivors get the same list once the news has reached them.)");
}

void bind_lifetime(nb::class_<PyGroup>& group) {
  const auto name = any("name") = nb::none();
  const auto timeout = any("timeout") = nb::none();
  const auto exclude_late = any("exclude_late") = false;
  group
      .def("subgroup", subgroup, any("ranks"), nb::kw_only(), name, timeout,
           R"(Forms the group of `ranks`, numbered in that order. Only they call it.

`timeout` bounds the forming and becomes the new group's timeout.

Example:
    >>> if group.rank in (0, 2):
    ...     pair = group.subgroup([0, 2], name="pair"))")
      .def("split", split, any("color"), any("order") = 0, nb::kw_only(), name, timeout,
           R"(Forms one group for each `color`, ordered by `order` and then by rank.

Every member calls it. One whose color is None joins no group and gets None.

Example:
    >>> row = group.split(group.rank // 4))")
      .def("shrink", shrink, any("exclude") = nb::tuple(), nb::kw_only(), name, timeout,
           any("force") = false, exclude_late,
           R"(Ends this group and returns one of the survivors, who all call it.

Members that are dead, have left or are in `exclude` are left out. So are those that have not called
it within `timeout` seconds. The callers must be a majority of the living, not counting excluded
members on a caller's host, or the half with the lowest member if they exclude the rest. With `force`
any number will do, and you vouch that no other part of the group goes on. With `exclude_late`,
those that are late count as named in `exclude`, if that makes a quorum.

Example:
    >>> try:
    ...     group.all_reduce(x)
    ... except plait.PeerError:
    ...     group = group.shrink())")
      .def(
          "grow", grow, nb::kw_only(), name, timeout, exclude_late,
          R"(Ends this group and returns one of its members and the newcomers that wait. All call it.

The job must have been started with `join` or PLAIT_JOIN. If anybody dies or is `timeout` seconds late
meanwhile, it is a shrink() instead, and the newcomers wait for the next call.

Example:
    >>> if group.takes_newcomers:
    ...     group = group.grow())")
      .def("rejoin", rejoin, nb::kw_only(), timeout,
           R"(For a rank that was left out: waits as a newcomer, and returns the grown group.

It closes this group, and raises PeerError if the job has ended.)")
      .def(
          "abort", [](const PyGroup& self) { self->abort(); }, ReleaseGil(),
          "Fails all pending and later calls: with CancelledError here, PeerError on the peers.")
      .def(
          "close", [](const PyGroup& self) { self->close(); }, ReleaseGil(),
          "Leaves the group and tells the peers. Pending work gets two seconds to finish.");
}

}  // namespace

void bind_group(nb::module_& module) {
  nb::class_<PyGroup> group(module, "Group", R"(A set of ranks that run collectives together.

Members make the same collectives in the same order. Each call is checked against the peers' before
any output is written. Calls take NumPy arrays, torch tensors and other DLPack arrays on the CPU,
with any strides, and these options:

    async_op: Return a Work at once.
    timeout: Seconds that replace the group's timeout.
    key: Pairs a collective with the peers' calls of that key, whatever the order of the calls.

Example:
    >>> group = plait.init().world
    >>> group.all_reduce(x, key="grad/3", timeout=60))");
  bind_state(group);
  bind_collectives(group);
  bind_lifetime(group);
}

}  // namespace plait::python
