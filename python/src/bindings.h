#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "gil.h"
#include "plait/context.h"
#include "plait/group.h"
#include "plait/work.h"

namespace plait::python {

// Holds a handle whose last copy closes something. Closing waits, so it runs without the GIL.
template <typename Handle>
class Closing {
 public:
  explicit Closing(Handle handle) : handle_(std::move(handle)) {}
  Closing(Closing&& other) noexcept : handle_(std::exchange(other.handle_, std::nullopt)) {}
  Closing& operator=(Closing&&) = delete;
  ~Closing() {
    if (handle_) without_gil([this] { handle_.reset(); });
  }

  const Handle& operator*() const { return *handle_; }
  const Handle* operator->() const { return &*handle_; }

 private:
  std::optional<Handle> handle_;
};

using PyContext = Closing<Context>;
using PyGroup = Closing<Group>;

// The same for an object that cannot be copied, or that lives in a context.
template <typename T>
struct Shared {
  explicit Shared(std::shared_ptr<T> object) : pointer(std::move(object)) {}
  T& operator*() const { return **pointer; }
  T* operator->() const { return pointer->get(); }

  Closing<std::shared_ptr<T>> pointer;
};

struct PyWork {
  nb::object group;  // Outlives `work`, so that dropping `work` never closes the group.
  nb::object array;  // The result of a keyed broadcast, once it is known.
  Work work;

  nb::object result();
};

// An argument that takes any object, so that Arguments can judge it.
inline auto any(const char* name) { return nb::arg(name).none(); }

void bind_pool(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_controller(nb::module_& module);
void bind_work(nb::module_& module);
void bind_pipeline(nb::module_& module);
void bind_group(nb::module_& module);
void bind_ps(nb::module_& module);
void bind_collectives(nb::class_<PyGroup>& group);

}  // namespace plait::python
