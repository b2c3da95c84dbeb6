// Binds the collectives, sends and receives of plait.Group. Each converts its arguments with the
// GIL, and then calls plait::Group without it. No state.

#include "arguments.h"
#include "bindings.h"

namespace plait::python {
namespace {

using nb::handle;
using Self = nb::pointer_and_handle<PyGroup>;

// Makes the call without the GIL.
template <typename Method, typename... Values>
PyWork start(Self self, const Arguments& arguments, Method method, const Values&... values) {
  const Group& group = **self.p;
  Work work = without_gil([&] { return (group.*method)(values..., arguments.options()); });
  return {.group = nb::borrow(self.h), .array = {}, .work = std::move(work)};
}

// The same for a call that returns its Work if it is asynchronous, and else None.
template <typename Method, typename... Values>
nb::object run(Self self, const Arguments& arguments, Method method, const Values&... values) {
  PyWork work = start(self, arguments, method, values...);
  return arguments.async_op() ? nb::cast(std::move(work)) : nb::none();
}

// Each function converts its arguments from left to right, so the first wrong one is reported.

nb::object barrier(Self self, handle async_op, handle timeout, handle key) {
  const Arguments arguments(async_op, timeout, key);
  return run(self, arguments, &Group::barrier);
}

nb::object all_reduce(Self self, handle data, handle op, handle factor, handle compress,
                      handle async_op, handle timeout, handle key) {
  Arguments arguments(async_op, timeout, key);
  const Array array = arguments.array("data", data);
  const Reduction reduction = arguments.reduction(op, factor);
  arguments.compress(compress);
  return run(self, arguments, &Group::all_reduce, array, reduction);
}

nb::object reduce(Self self, handle data, handle root, handle op, handle factor, handle async_op,
                  handle timeout, handle key) {
  Arguments arguments(async_op, timeout, key);
  const Array array = arguments.array("data", data);
  const Rank to = arguments.rank("root", root);
  return run(self, arguments, &Group::reduce, array, to, arguments.reduction(op, factor));
}

nb::object keyed_broadcast(Self self, Arguments& arguments, handle data, handle is_source) {
  std::optional<Array> array;
  if (!data.is_none()) array = arguments.array("data", data);
  PyWork work = start(self, arguments, &Group::keyed_broadcast, array,
                      arguments.flag("is_source", is_source));
  if (array) work.array = nb::borrow(data);
  return arguments.async_op() ? nb::cast(std::move(work)) : work.result();
}

nb::object broadcast(Self self, handle data, handle root, handle is_source, handle async_op,
                     handle timeout, handle key) {
  Arguments arguments(async_op, timeout, key);
  if (root.is_none() && !key.is_none()) return keyed_broadcast(self, arguments, data, is_source);
  if (root.is_none()) arguments.refuse("broadcast needs a root, or else a key and is_source");
  if (!is_source.is_none()) arguments.refuse("broadcast takes root or is_source, not both");
  const Array array = arguments.array("data", data);
  return run(self, arguments, &Group::broadcast, array, arguments.rank("root", root));
}

nb::object all_gather(Self self, handle output, handle input, handle counts, handle async_op,
                      handle timeout, handle key) {
  Arguments arguments(async_op, timeout, key);
  const Parts parts = arguments.parts("output", output, "counts", counts);
  return run(self, arguments, &Group::all_gather, parts, arguments.array("input", input));
}

nb::object gather(Self self, handle output, handle input, handle root, handle counts,
                  handle async_op, handle timeout, handle key) {
  Arguments arguments(async_op, timeout, key);
  const Parts parts = arguments.parts("output", output, "counts", counts);
  const Array mine = arguments.array("input", input);
  return run(self, arguments, &Group::gather, parts, mine, arguments.rank("root", root));
}

nb::object scatter(Self self, handle output, handle input, handle root, handle counts,
                   handle async_op, handle timeout, handle key) {
  Arguments arguments(async_op, timeout, key);
  const Array mine = arguments.array("output", output);
  const Parts parts = arguments.parts("input", input, "counts", counts);
  return run(self, arguments, &Group::scatter, mine, parts, arguments.rank("root", root));
}

nb::object reduce_scatter(Self self, handle output, handle input, handle op, handle factor,
                          handle counts, handle compress, handle async_op, handle timeout,
                          handle key) {
  Arguments arguments(async_op, timeout, key);
  const Array mine = arguments.array("output", output);
  const Parts parts = arguments.parts("input", input, "counts", counts);
  const Reduction reduction = arguments.reduction(op, factor);
  arguments.compress(compress);
  return run(self, arguments, &Group::reduce_scatter, mine, parts, reduction);
}

nb::object all_to_all(Self self, handle output, handle input, handle output_counts,
                      handle input_counts, handle async_op, handle timeout, handle key) {
  Arguments arguments(async_op, timeout, key);
  const Parts received = arguments.parts("output", output, "output_counts", output_counts);
  const Parts sent = arguments.parts("input", input, "input_counts", input_counts);
  return run(self, arguments, &Group::all_to_all, received, sent);
}

nb::object send(Self self, handle data, handle peer, handle tag, handle async_op, handle timeout) {
  Arguments arguments(async_op, timeout, nb::none());
  const Array array = arguments.array("data", data);
  const Rank to = arguments.rank("peer", peer);
  return run(self, arguments, &Group::send, array, to, arguments.integer("tag", tag));
}

nb::object recv(Self self, handle data, handle peer, handle tag, handle async_op, handle timeout) {
  Arguments arguments(async_op, timeout, nb::none());
  const Array array = arguments.array("data", data);
  const Rank from = peer.is_none() ? kAnySource : arguments.rank("peer", peer);
  PyWork work = start(self, arguments, &Group::recv, array, from, arguments.integer("tag", tag));
  if (arguments.async_op()) return nb::cast(std::move(work));
  return nb::int_(from != kAnySource ? from : *without_gil([&] { return work.work.source(); }));
}

auto optional(const char* name) { return any(name) = nb::none(); }

// Defines a method whose last arguments are the options of a collective.
template <typename Function, typename... Extras>
void def_collective(nb::class_<PyGroup>& group, const char* name, Function function,
                    const char* doc, const Extras&... extras) {
  group.def(name, function, extras..., any("async_op") = false, optional("timeout"),
            optional("key"), doc);
}

void bind_whole_array_calls(nb::class_<PyGroup>& group) {
  def_collective(group, "barrier", barrier, "Returns once every member has called it.",
                 nb::kw_only());
  def_collective(group, "all_reduce", all_reduce,
                 R"(Replaces `data` on every rank with the reduction of all ranks' `data`.

`op` is sum, avg, product, min, max, band, bor, bxor or premul_sum, which multiplies each rank's
values by that rank's `factor` first.

`compress` is "bfloat16" or "int8". It shrinks, with loss, what a floating sum or average sends
between hosts. With a `key`, what one call loses is added to the next call of that key.

Example:
    >>> group.all_reduce(x, op="max")
    >>> group.all_reduce(gradient, compress="int8", key="grad/3"))",
                 any("data"), any("op") = "sum", nb::kw_only(), optional("factor"),
                 optional("compress"));
  def_collective(group, "reduce", reduce,
                 R"(Like all_reduce, but only `root` gets the result. Other ranks only read.

Example:
    >>> group.reduce(loss, 0, op="avg"))",
                 any("data"), any("root"), any("op") = "sum", nb::kw_only(), optional("factor"));
  def_collective(group, "broadcast", broadcast,
                 R"(Copies one rank's `data` into every other rank's.

That rank is `root`. With a `key` and no root it is the one that passes is_source=True. The call
then returns the array, and a receiver may pass None to get a new one of the source's shape and
type.

Example:
    >>> group.broadcast(x, 0)
    >>> table = group.broadcast(table_or_none, key="table", is_source=table_or_none is not None))",
                 any("data"), optional("root"), nb::kw_only(), optional("is_source"));
}

void bind_calls_on_parts(nb::class_<PyGroup>& group) {
  def_collective(group, "all_gather", all_gather,
                 R"(Copies each rank's `input` into its part of every rank's `output`.

`output` is a list with an array for each rank, or one array that is cut into parts of `counts`
elements, or else into equal parts.

Example:
    >>> everyone = numpy.empty((group.size, *x.shape), x.dtype)
    >>> group.all_gather(everyone, x))",
                 any("output"), any("input"), nb::kw_only(), optional("counts"));
  def_collective(group, "gather", gather,
                 R"(Like all_gather, but only `root` has an `output`; the others pass None.

Example:
    >>> group.gather(everyone if group.rank == 0 else None, x, 0))",
                 any("output"), any("input"), any("root"), nb::kw_only(), optional("counts"));
  def_collective(group, "scatter", scatter,
                 R"(Copies each rank's part of the root's `input` into that rank's `output`.

`input` has parts like all_gather's output. Ranks other than `root` pass None.

Example:
    >>> group.scatter(shard, shards if group.rank == 0 else None, 0))",
                 any("output"), any("input"), any("root"), nb::kw_only(), optional("counts"));
  def_collective(group, "reduce_scatter", reduce_scatter,
                 R"(Reduces all ranks' `input` and gives each rank its part of that in `output`.

`input` has parts like all_gather's output. `op`, `factor` and `compress` are as in all_reduce.

Example:
    >>> group.reduce_scatter(shard, gradients, op="avg"))",
                 any("output"), any("input"), any("op") = "sum", nb::kw_only(), optional("factor"),
                 optional("counts"), optional("compress"));
  def_collective(group, "all_to_all", all_to_all,
                 R"(Copies part j of rank i's `input` into part i of rank j's `output`.

Both have parts like all_gather's output.

Example:
    >>> group.all_to_all(received, sent, output_counts=[1, 3], input_counts=[1, 2]))",
                 any("output"), any("input"), nb::kw_only(), optional("output_counts"),
                 optional("input_counts"));
}

void bind_sends(nb::class_<PyGroup>& group) {
  group.def(
      "send", send, any("data"), any("peer"), nb::kw_only(), any("tag") = 0,
      any("async_op") = false, optional("timeout"),
      R"(Sends `data` to the oldest receive of this `tag` on `peer`, and waits for that receive.

The two arrays must be equal in type and count.

Example:
    >>> group.send(x, 1, tag=7))");
  group.def("recv", recv, any("data"), optional("peer"), nb::kw_only(), any("tag") = 0,
            any("async_op") = false, optional("timeout"),
            R"(Receives into `data` from `peer`, or from any rank, and returns the sender.

Example:
    >>> sender = group.recv(x, tag=7))");
}

}  // namespace

void bind_collectives(nb::class_<PyGroup>& group) {
  bind_whole_array_calls(group);
  bind_calls_on_parts(group);
  bind_sends(group);
}

}  // namespace plait::python
