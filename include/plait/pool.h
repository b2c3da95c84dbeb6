#pragma once

#include <atomic>
#include <concepts>
#include <cstddef>
#include <exception>
#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <system_error>
#include <type_traits>
#include <utility>
#include <vector>

#include "plait/error.h"
#include "plait/export.h"

namespace plait {

struct SpinPolicy;
namespace detail {
class Scheduler;
}  // namespace detail

struct PoolOptions {
  // Counting the caller. 0 takes this rank's share of what affinity and the CPU quota allow.
  int threads = 0;
  // Ranks that share this process's cores.
  int ranks_on_host = 1;
  // Binds each thread that the pool starts to one core. Callers stay as they are.
  bool pin = false;
  // Which of `ranks_on_host` this is, so that ranks pin to different cores.
  int rank_on_host = 0;
};

struct TaskFailure {
  size_t index;  // Of the task, or the `begin` of a loop's piece.
  std::exception_ptr cause;
};

// Tasks failed. All the others have run.
class PLAIT_API TaskError : public Error {
 public:
  explicit TaskError(std::vector<TaskFailure> failures);

  // By ascending index.
  const std::vector<TaskFailure>& failures() const { return *failures_; }

 private:
  std::shared_ptr<const std::vector<TaskFailure>> failures_;
};

// A callable without arguments. It fails by throwing, or by returning false or an error_code that
// is set.
class Task {
 public:
  template <std::invocable Body>
  // NOLINTNEXTLINE(google-explicit-constructor): callers pass lambdas.
  Task(Body body)
      : body_([body = std::move(body)]() mutable {
          using Result = std::invoke_result_t<Body&>;
          if constexpr (std::is_same_v<Result, bool>) {
            if (!body()) throw Error("the task returned false");
          } else if constexpr (std::is_same_v<Result, std::error_code>) {
            if (const std::error_code code = body()) throw std::system_error(code);
          } else {
            static_assert(std::is_void_v<Result>, "a task returns void, bool or std::error_code");
            body();
          }
        }) {}

  const std::function<void()>& body() const { return body_; }

 private:
  std::function<void()> body_;
};

// Fork-join threads. The caller takes part, and threads that run out of work steal from the
// others. Threads start on first need; when idle they spin briefly, then sleep.
//
// Calls may be nested and may come from many threads at once. They share the pool's threads, so
// tasks must not count on running at the same time. A forked child starts threads of its own.
class PLAIT_API Pool {
 public:
  explicit Pool(PoolOptions options = {});
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  // The most threads that work on one call, counting the caller.
  int size() const { return size_.load(std::memory_order_relaxed); }

  // Calls `body(begin, end)` on disjoint pieces that cover [0, count), and returns when all are
  // done. Pieces begin at multiples of `grain` and may be many grains long. Throws TaskError.
  template <typename Body>
  void parallel_for(size_t count, size_t grain, Body&& body) {
    if constexpr (std::is_function_v<std::remove_reference_t<Body>>) {
      parallel_for(count, grain, &body);
    } else if (count > grain && size() > 1) {
      const auto call = [](void* erased, size_t begin, size_t end) {
        (*static_cast<std::remove_reference_t<Body>*>(erased))(begin, end);
      };
      run_parallel(count, grain, call,
                   const_cast<void*>(static_cast<const void*>(std::addressof(body))));
    } else if (count > 0) {
      try {
        body(size_t{0}, count);
      } catch (...) {
        throw TaskError({{0, std::current_exception()}});
      }
    }
  }

  // Runs every task, and returns when all are done. Throws TaskError.
  void run(std::span<const Task> tasks);
  void run(std::initializer_list<Task> tasks) { run(std::span(tasks.begin(), tasks.size())); }

  // Ends the threads and sets the size, as PoolOptions::threads does. Throws Error if a call is
  // using the threads.
  void resize(int threads);
  // Ends the threads, until a call needs them again. Throws as resize() does.
  void shutdown() { resize(size()); }

 private:
  friend class detail::Scheduler;
  class Threads;

  // How threads that share cores with this pool should wait.
  SpinPolicy spin_policy();
  void run_parallel(size_t count, size_t grain, void (*call)(void*, size_t, size_t), void* body);
  Threads& own_threads();

  PoolOptions options_;
  std::atomic<int> size_;
  std::atomic<Threads*> threads_{nullptr};  // Made on first need, and again after a fork.
};

}  // namespace plait
