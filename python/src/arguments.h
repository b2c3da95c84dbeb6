#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gil.h"
#include "plait/group.h"

namespace plait::python {

// Converts the arguments of one call. A wrong one does not throw: it yields a placeholder, and its
// description becomes the call's *refusal*. So the call still reaches the library, and fails on the
// peers too. It lives on one thread's stack, and converting needs the GIL.
class Arguments {
 public:
  Arguments() = default;
  // For a call that takes CallOptions.
  Arguments(nb::handle async_op, nb::handle timeout, nb::handle key);
  ~Arguments();
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;

  Array array(std::string_view name, nb::handle value);
  // From None, a list or tuple of arrays, or one array and optional counts.
  Parts parts(std::string_view name, nb::handle value, std::string_view counts_name,
              nb::handle counts);
  Reduction reduction(nb::handle op, nb::handle factor);
  // Sets CallOptions::compress.
  void compress(nb::handle value);
  Rank rank(std::string_view name, nb::handle value);
  std::vector<Rank> ranks(std::string_view name, nb::handle value);
  int64_t integer(std::string_view name, nb::handle value);
  bool flag(std::string_view name, nb::handle value);
  std::string text(std::string_view name, nb::handle value);
  Seconds seconds(std::string_view name, nb::handle value);
  std::optional<Seconds> timeout(nb::handle value);
  GroupOptions group_options(nb::handle name, nb::handle timeout);

  // Keeps the first reason.
  void refuse(std::string reason);
  bool refused() const { return !refusal_.empty(); }
  // For calls that involve no peer.
  void throw_if_refused() const;

  bool async_op() const { return async_op_; }
  // The result points into this object, and is valid until the next conversion.
  CallOptions options() const { return {async_op_, timeout_, key_, refusal_, compress_}; }

 private:
  void refuse_value(std::string_view name, std::string_view wanted, nb::handle value);
  std::optional<int64_t> integer_in(std::string_view name, nb::handle value, int64_t low,
                                    int64_t high);
  std::vector<int64_t> integers_in(std::string_view name, nb::handle value, int64_t low,
                                   int64_t high);

  std::string refusal_;
  bool async_op_ = false;
  std::optional<Seconds> timeout_;
  std::string key_;
  Compression compress_ = Compression::none;
};

// For a timeout whose refusal concerns no peer. Throws ArgumentError.
std::optional<Seconds> checked_timeout(nb::handle value);

}  // namespace plait::python
