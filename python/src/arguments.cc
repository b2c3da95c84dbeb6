// Converts and checks the Python arguments of one call. The first wrong one is recorded as the
// call's *refusal*, which the library reports on every rank. An Arguments belongs to one thread,
// which holds the GIL.

#include "arguments.h"

#include <limits>
#include <utility>

#include "arrays.h"
#include "plait/error.h"
#include "python_ref.h"

namespace plait::python {
namespace {

using RankLimits = std::numeric_limits<Rank>;
using IntegerLimits = std::numeric_limits<int64_t>;

std::optional<std::string_view> as_text(nb::handle value) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (text != nullptr) return std::string_view(text, size);
  PyErr_Clear();
  return std::nullopt;
}

std::optional<double> as_number(nb::handle value) {
  const double number = PyFloat_AsDouble(value.ptr());
  if (number != -1.0 || PyErr_Occurred() == nullptr) return number;
  PyErr_Clear();
  return std::nullopt;
}

// A short value as it is written, anything else by its type.
std::string describe(nb::handle value) {
  constexpr size_t kLongest = 40;
  PyObject* object = value.ptr();
  if (value.is_none() || PyLong_Check(object) || PyFloat_Check(object) || PyUnicode_Check(object)) {
    const nb::object written = nb::steal(PyObject_Repr(object));
    const auto text = written.is_valid() ? as_text(written) : std::nullopt;
    if (text && text->size() <= kLongest) return std::string(*text);
    PyErr_Clear();
  }
  return std::string("a value of type ") + Py_TYPE(object)->tp_name;
}

std::string element_name(std::string_view name, size_t index) {
  return std::string(name) + "[" + std::to_string(index) + "]";
}

std::string op_choices() {
  std::string choices = "one of";
  for (size_t op = 0; op < kReduceOpCount; ++op) {
    choices.append(op == 0 ? " " : ", ").append(name(static_cast<ReduceOp>(op)));
  }
  return choices;
}

}  // namespace

Arguments::Arguments(nb::handle async_op, nb::handle timeout, nb::handle key)
    : async_op_(flag("async_op", async_op)),
      timeout_(this->timeout(timeout)),
      key_(text("key", key)) {}

Arguments::~Arguments() { release_dropped_refs(); }

Array Arguments::array(std::string_view name, nb::handle value) {
  try {
    return borrow_array(value, async_op_);
  } catch (const NotAnArray& problem) {
    refuse(std::string(name) + " " + problem.reason);
  } catch (const ArgumentError& error) {
    refuse(std::string(name) + " has an impossible layout (" + error.what() + ")");
  }
  return {};
}

Parts Arguments::parts(std::string_view name, nb::handle value, std::string_view counts_name,
                       nb::handle counts) {
  const bool is_list = PyList_Check(value.ptr()) || PyTuple_Check(value.ptr());
  if (!is_list && !value.is_none()) {
    Array whole = array(name, value);
    if (counts.is_none()) return whole;
    const std::vector<int64_t> given = integers_in(counts_name, counts, 0, IntegerLimits::max());
    if (given.empty()) refuse(std::string(counts_name) + " is empty; it needs one for each rank");
    return {std::move(whole), {given.begin(), given.end()}};
  }
  if (!is_list) return {};
  if (!counts.is_none()) {
    refuse(std::string(counts_name) + " cuts one array, but " + std::string(name) + " is a list");
  }
  std::vector<Array> arrays;
  for (const nb::handle part : nb::tuple(value)) {
    arrays.push_back(array(element_name(name, arrays.size()), part));
  }
  return arrays;
}

Reduction Arguments::reduction(nb::handle op, nb::handle factor) {
  const std::optional<ReduceOp> known = parse_reduce_op(as_text(op).value_or(""));
  if (!known) {
    refuse_value("op", op_choices(), op);
    return {};
  }
  if (factor.is_none()) return *known;
  const std::optional<double> number = as_number(factor);
  if (!number) refuse_value("factor", "a number", factor);
  if (known != ReduceOp::premul_sum) refuse("factor needs op='premul_sum', not " + describe(op));
  return {*known, number.value_or(1.0)};
}

void Arguments::compress(nb::handle value) {
  if (value.is_none()) return;
  const std::optional<Compression> known = parse_compression(as_text(value).value_or(""));
  if (!known) refuse_value("compress", "'bfloat16', 'int8' or None", value);
  compress_ = known.value_or(Compression::none);
}

Rank Arguments::rank(std::string_view name, nb::handle value) {
  // The placeholder is no member of any group, and is not kAnySource.
  return integer_in(name, value, 0, RankLimits::max()).value_or(RankLimits::max());
}

std::vector<Rank> Arguments::ranks(std::string_view name, nb::handle value) {
  const std::vector<int64_t> given = integers_in(name, value, 0, RankLimits::max());
  return {given.begin(), given.end()};
}

int64_t Arguments::integer(std::string_view name, nb::handle value) {
  return integer_in(name, value, IntegerLimits::min(), IntegerLimits::max()).value_or(0);
}

bool Arguments::flag(std::string_view name, nb::handle value) {
  if (value.ptr() == Py_False) return false;
  const int truth = PyObject_IsTrue(value.ptr());
  if (truth < 0) {
    PyErr_Clear();
    refuse_value(name, "True or False", value);
  }
  return truth > 0;
}

Seconds Arguments::seconds(std::string_view name, nb::handle value) {
  const std::optional<double> number = as_number(value);
  if (number && *number >= 0) return Seconds(*number);
  refuse_value(name, "a number of seconds, at least 0", value);
  return {};
}

std::optional<Seconds> Arguments::timeout(nb::handle value) {
  if (value.is_none()) return std::nullopt;
  const Seconds given = seconds("timeout", value);
  return refused() && given == Seconds::zero() ? std::nullopt : std::optional(given);
}

GroupOptions Arguments::group_options(nb::handle name, nb::handle timeout) {
  return {.name = text("name", name), .timeout = this->timeout(timeout)};
}

void Arguments::refuse(std::string reason) {
  if (!refused()) refusal_ = std::move(reason);
}

void Arguments::throw_if_refused() const {
  if (refused()) throw ArgumentError(refusal_);
}

void Arguments::refuse_value(std::string_view name, std::string_view wanted, nb::handle value) {
  refuse(std::string(name) + " must be " + std::string(wanted) + ", not " + describe(value));
}

std::optional<int64_t> Arguments::integer_in(std::string_view name, nb::handle value, int64_t low,
                                             int64_t high) {
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (number == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    refuse_value(name, "an integer", value);
    return std::nullopt;
  }
  if (overflow == 0 && low <= number && number <= high) return number;
  const std::string written = overflow == 0 ? std::to_string(number) : describe(value);
  refuse(std::string(name) + " is out of range: " + written);
  return std::nullopt;
}

std::vector<int64_t> Arguments::integers_in(std::string_view name, nb::handle value, int64_t low,
                                            int64_t high) {
  const nb::object items = nb::steal(PySequence_Tuple(value.ptr()));
  if (!items.is_valid()) {
    PyErr_Clear();
    refuse_value(name, "a sequence of integers", value);
    return {};
  }
  std::vector<int64_t> numbers;
  for (const nb::handle item : nb::borrow<nb::tuple>(items)) {
    numbers.push_back(integer_in(element_name(name, numbers.size()), item, low, high).value_or(0));
  }
  return numbers;
}

std::string Arguments::text(std::string_view name, nb::handle value) {
  if (value.is_none()) return {};
  const std::string_view given = as_text(value).value_or("");
  if (given.empty()) refuse_value(name, "a string that is not empty", value);
  return std::string(given);
}

std::optional<Seconds> checked_timeout(nb::handle value) {
  Arguments arguments;
  const std::optional<Seconds> timeout = arguments.timeout(value);
  arguments.throw_if_refused();
  return timeout;
}

}  // namespace plait::python
