#pragma once

#include <coroutine>
#include <exception>
#include <optional>
#include <utility>

// Coroutines that say what they wait for and never block. Whoever polls them does the waiting: the
// caller's thread, the event loop or a simulator. Destroying a coroutine cancels it at its current
// suspension point. There is no lock: only one thread at a time may use a coroutine.

namespace plait {

// The innermost suspended coroutine of a chain of co_awaits, and the condition that it waits for.
struct Suspension {
  std::coroutine_handle<> coroutine;
  bool (*ready)(void* condition) = nullptr;  // Null if it may resume at once.
  void* condition = nullptr;
};

// A coroutine that returns T. It starts when first polled or awaited, and may await other
// Coroutines.
template <typename T>
class [[nodiscard]] Coroutine {
 public:
  struct promise_type {  // NOLINT(readability-identifier-naming): the language's name.
    struct ReturnToParent : std::suspend_always {
      std::coroutine_handle<> await_suspend(std::coroutine_handle<promise_type> self) noexcept {
        return self.promise().parent;
      }
    };

    Coroutine get_return_object() {
      const auto handle = std::coroutine_handle<promise_type>::from_promise(*this);
      own_suspension.coroutine = handle;
      return Coroutine(handle);
    }
    std::suspend_always initial_suspend() { return {}; }
    ReturnToParent final_suspend() noexcept { return {}; }
    void return_value(T result) { value.emplace(std::move(result)); }
    void unhandled_exception() { error = std::current_exception(); }

    Suspension own_suspension;
    Suspension* suspension = &own_suspension;  // Points to the outermost coroutine's.
    std::coroutine_handle<> parent = std::noop_coroutine();
    std::optional<T> value;
    std::exception_ptr error;
  };

  Coroutine(Coroutine&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Coroutine& operator=(Coroutine&&) = delete;
  ~Coroutine() {
    if (handle_) handle_.destroy();
  }

  // If the awaited condition holds, runs to the next suspension or the end, and returns true. Only
  // for the outermost coroutine, and only until done().
  bool poll() {
    const Suspension& at = handle_.promise().own_suspension;
    if (at.ready != nullptr && !at.ready(at.condition)) return false;
    at.coroutine.resume();
    return true;
  }

  bool done() const { return handle_.done(); }

  // Once done(): returns what the coroutine returned, or throws what it threw.
  T result() {
    if (handle_.promise().error) std::rethrow_exception(handle_.promise().error);
    return std::move(*handle_.promise().value);
  }

  bool await_ready() const { return false; }
  template <typename Promise>
  std::coroutine_handle<> await_suspend(std::coroutine_handle<Promise> parent) {
    handle_.promise().parent = parent;
    handle_.promise().suspension = parent.promise().suspension;
    return handle_;
  }
  T await_resume() { return result(); }

 private:
  explicit Coroutine(std::coroutine_handle<promise_type> handle) : handle_(handle) {}

  std::coroutine_handle<promise_type> handle_;
};

// `co_await Until(condition)` resumes once `condition()` holds. It always suspends first, so that a
// long coroutine lets other work run.
template <typename Condition>
class [[nodiscard]] Until : public std::suspend_always {
 public:
  explicit Until(Condition condition) : condition_(std::move(condition)) {}

  template <typename Promise>
  void await_suspend(std::coroutine_handle<Promise> self) {
    *self.promise().suspension = {
        self, [](void* condition) { return (*static_cast<Condition*>(condition))(); }, &condition_};
  }

 private:
  Condition condition_;
};

inline auto let_others_run() {
  return Until([] { return true; });
}

}  // namespace plait
