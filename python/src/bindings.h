#pragma once

// The C++ types behind the classes of plait._core, and the functions that bind them. The GIL guards
// these wrappers; the library's objects inside them do their own locking.

#include <memory>
#include <optional>
#include <utility>

#include "gil.h"
#include "plait/context.h"
#include "plait/group.h"
#include "plait/work.h"

namespace plait::python {

// Holds a library handle, and destroys it without the GIL: the last copy closes its object, which
// may wait for threads that need the GIL.
template <typename Handle>
class GilFreeHandle {
 public:
  explicit GilFreeHandle(Handle handle) : handle_(std::move(handle)) {}
  GilFreeHandle(GilFreeHandle&& other) noexcept
      : handle_(std::exchange(other.handle_, std::nullopt)) {}
  GilFreeHandle& operator=(GilFreeHandle&&) = delete;
  ~GilFreeHandle() {
    if (handle_) without_gil([this] { handle_.reset(); });
  }

  const Handle& operator*() const { return *handle_; }
  const Handle* operator->() const { return &*handle_; }

 private:
  std::optional<Handle> handle_;
};

using PyContext = GilFreeHandle<Context>;
using PyGroup = GilFreeHandle<Group>;

// The same for an object that cannot be copied, or that lives in a context.
template <typename T>
struct Shared {
  explicit Shared(std::shared_ptr<T> object) : pointer(std::move(object)) {}
  T& operator*() const { return **pointer; }
  T* operator->() const { return pointer->get(); }

  GilFreeHandle<std::shared_ptr<T>> pointer;
};

struct PyWork {
  nb::object group;  // Outlives `work`, so that dropping `work` never closes the group.
  nb::object array;  // The result of a keyed broadcast, once it is known.
  Work work;

  nb::object result();
};

// An argument that takes any object, None included, so that Arguments can check it.
inline auto any(const char* name) { return nb::arg(name).none(); }

void bind_pool(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_controller(nb::module_& module);
void bind_work(nb::module_& module);
void bind_pipeline(nb::module_& module);
void bind_group(nb::module_& module);
void bind_ps(nb::module_& module);
void bind_ps_keys(nb::module_& module);
void bind_collectives(nb::class_<PyGroup>& group);

}  // namespace plait::python
