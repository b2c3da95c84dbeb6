#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "plait/guard.h"
#include "plait/mutex.h"

namespace plait::guard {

// Does what may block inside a backend or a device's driver, on short-lived threads
// ("plait-guard"). Safe on any thread. `mutex_` guards the list of threads.
class Enforcer {
 public:
  // Borrows `options`.
  explicit Enforcer(const GuardOptions& options) : options_(options) {}
  ~Enforcer() { close(); }

  // Whether the devices finish their present work within `patience`. It blocks the caller.
  bool devices_finish(Seconds patience);
  // The same on another thread, which then calls `done`.
  void probe_devices(Seconds patience, std::function<void(bool)> done);
  // Gives the devices `patience` to finish their work, and aborts those groups. If 5 s later an
  // abort has not returned, or `is_stuck` still holds, it prints `report` and ends the process with
  // status 1.
  void free_rank(Seconds patience, const std::vector<uint64_t>& groups,
                 const std::function<bool()>& is_stuck, const std::string& report);
  // Waits until every free_rank() so far has aborted its groups, or ended the process.
  void await_aborts() const;
  // Cuts a probe short, and waits for the threads. Later requests are dropped.
  void close();

 private:
  struct Task {
    std::thread thread;
    std::shared_ptr<std::atomic<bool>> done;
  };

  void run(std::function<void()> body);
  bool poll_devices(Seconds patience) const;

  const GuardOptions& options_;
  std::atomic<bool> closed_{false};
  std::atomic<int> freeing_{0};  // The threads of free_rank() that have not finished.
  Mutex mutex_;
  std::vector<Task> tasks_ PLAIT_GUARDED_BY(mutex_);
};

// Prints an error's text to standard error as one piece.
void print_report(std::string_view report);

}  // namespace plait::guard
