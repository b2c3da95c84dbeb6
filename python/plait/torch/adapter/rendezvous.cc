// Wraps a c10d::Store, also one written in Python, as the key-value store through which Plait's
// ranks find each other. No state.

#include "rendezvous.h"

#include <pybind11/pybind11.h>

#include <string_view>

#include "errors.h"

namespace plait::adapter {
namespace {

// What pybind11 throws when a Python store lacks a method.
bool is_missing_method(const std::exception& error) {
  return std::string_view(error.what()).find("pure virtual function") != std::string_view::npos;
}

// For a store without check(), whose wait() says by an exception that a key is absent.
bool appears_soon(c10d::Store& store, const std::string& key) {
  try {
    store.wait({key}, Milliseconds(10));
    return true;
  } catch (const pybind11::error_already_set& raised) {
    const pybind11::gil_scoped_acquire gil;
    if (!raised.matches(PyExc_Exception)) throw;  // Ctrl-C.
    return false;
  } catch (const std::exception& error) {
    return is_missing_method(error);  // Without wait() too, only get() can tell.
  }
}

bool has_key(c10d::Store& store, const std::string& key) {
  try {
    return store.check({key});
  } catch (const std::runtime_error& error) {
    if (!is_missing_method(error)) throw;
  }
  return appears_soon(store, key);
}

}  // namespace

KeyValueStore key_value_store(c10d::Store& store) {
  return {
      .set = [&store](const std::string& key, const std::string& value) { store.set(key, value); },
      .find = [&store](const std::string& key) -> std::optional<std::string> {
        std::string value = has_key(store, key) ? store.get_to_str(key) : "";
        if (value.empty()) return std::nullopt;
        return value;
      },
      .purpose = "create the process group",
  };
}

}  // namespace plait::adapter
