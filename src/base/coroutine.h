#pragma once

#include <coroutine>
#include <exception>
#include <optional>
#include <utility>

// Coroutines that describe what they wait for and leave the waiting to whoever polls them: the
// caller's thread, the progress loop or a simulator. Destroying a routine ends it where it stands.

namespace plait {

// Where the innermost coroutine of a routine stands, and what it waits for.
struct Suspension {
  std::coroutine_handle<> coroutine;
  bool (*ready)(void* condition) = nullptr;  // Null: at once.
  void* condition = nullptr;
};

// Starts when first polled or awaited. Routines may await other routines.
template <typename T>
class [[nodiscard]] Routine {
 public:
  struct promise_type {  // NOLINT(readability-identifier-naming): the language's name.
    struct ReturnToParent : std::suspend_always {
      std::coroutine_handle<> await_suspend(std::coroutine_handle<promise_type> self) noexcept {
        return self.promise().parent;
      }
    };

    Routine get_return_object() {
      const auto handle = std::coroutine_handle<promise_type>::from_promise(*this);
      own_suspension.coroutine = handle;
      return Routine(handle);
    }
    std::suspend_always initial_suspend() { return {}; }
    ReturnToParent final_suspend() noexcept { return {}; }
    void return_value(T result) { value.emplace(std::move(result)); }
    void unhandled_exception() { error = std::current_exception(); }

    Suspension own_suspension;
    Suspension* suspension = &own_suspension;  // The outermost routine's.
    std::coroutine_handle<> parent = std::noop_coroutine();
    std::optional<T> value;
    std::exception_ptr error;
  };

  Routine(Routine&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Routine& operator=(Routine&&) = delete;
  ~Routine() {
    if (handle_) handle_.destroy();
  }

  // Runs to the next wait if the current one is over, and says whether it did.
  bool poll() {
    const Suspension& at = handle_.promise().own_suspension;
    if (at.ready != nullptr && !at.ready(at.condition)) return false;
    at.coroutine.resume();
    return true;
  }

  bool done() const { return handle_.done(); }

  // Once done: what it returned, or threw.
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
  explicit Routine(std::coroutine_handle<promise_type> handle) : handle_(handle) {}

  std::coroutine_handle<promise_type> handle_;
};

// `co_await Until(condition)`. It always suspends, so that a long routine lets others run.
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
