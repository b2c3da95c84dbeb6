#pragma once

// Turns Plait's errors into the exceptions that PyTorch's callers expect. No state.

#include <plait/error.h>

#include <chrono>
#include <exception>
#include <string>

namespace plait::adapter {

using Milliseconds = std::chrono::milliseconds;

// A c10::DistBackendError.
std::exception_ptr backend_error(const std::string& message);

// What PyTorch's callers expect in place of `error`: a RuntimeError for a wrong argument, as from
// Gloo, and a DistBackendError for Plait's other errors. Anything else, null too, stays as it is.
std::exception_ptr translate(const std::exception_ptr& error, Milliseconds timeout);

// Calls `function`, and translates the error of Plait's that it throws.
template <typename Function>
auto translating(Milliseconds timeout, const Function& function) {
  try {
    return function();
  } catch (const Error&) {
    std::rethrow_exception(translate(std::current_exception(), timeout));
  }
}

}  // namespace plait::adapter
