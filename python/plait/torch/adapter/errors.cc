// Maps Plait's error classes to c10::Error and c10::DistBackendError. No state.

#include "errors.h"

#include <c10/util/Exception.h>

namespace plait::adapter {

std::exception_ptr backend_error(const std::string& message) {
  return std::make_exception_ptr(c10::DistBackendError({__func__, __FILE__, __LINE__}, message));
}

std::exception_ptr translate(const std::exception_ptr& error, Milliseconds timeout) {
  if (!error) return nullptr;
  try {
    std::rethrow_exception(error);
  } catch (const ArgumentError& cause) {
    return std::make_exception_ptr(c10::Error({__func__, __FILE__, __LINE__}, cause.what()));
  } catch (const TimeoutError& cause) {
    // Scripts written for Gloo, and PyTorch's tests, look for these words.
    return backend_error(c10::str(cause.what(), "\n  Timed out waiting ", timeout.count(), "ms"));
  } catch (const Error& cause) {
    return backend_error(cause.what());
  } catch (...) {
    return error;
  }
}

}  // namespace plait::adapter
