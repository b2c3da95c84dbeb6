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

// Aborts a backend's communicators, and probes whether the devices are stuck. Both may block inside
// the backend or a device's driver, so they run on short-lived threads ("plait-guard").
// Safe on any thread. `mutex_` guards the list of threads.
class Aborter {
 public:
  // Borrows `options`.
  explicit Aborter(const GuardOptions& options) : options_(options) {}
  ~Aborter() { close(); }

  // Whether the devices finish their present work within `grace_period`. It blocks the caller.
  bool devices_finish(Seconds grace_period);
  // The same on another thread, which then calls `done`.
  void probe_devices(Seconds grace_period, std::function<void(bool)> done);
  // Gives the devices `grace_period` to finish their work, and aborts those groups. If 5 s later an
  // abort has not returned, or `is_stuck` still holds, it prints `report` and ends the process with
  // status 1.
  void abort_groups(Seconds grace_period, const std::vector<uint64_t>& groups,
                    const std::function<bool()>& is_stuck, const std::string& report);
  // Waits until every abort_groups() so far has aborted its groups, or ended the process.
  void await_aborts() const;
  // Cuts a probe short, and waits for the threads. Later requests are dropped.
  void close();

 private:
  struct Task {
    std::thread thread;
    std::shared_ptr<std::atomic<bool>> done;
  };

  void run(std::function<void()> body);
  bool poll_devices(Seconds grace_period) const;

  const GuardOptions& options_;
  std::atomic<bool> closed_{false};
  std::atomic<int> aborts_{0};  // The threads of abort_groups() that have not finished.
  Mutex mutex_;
  std::vector<Task> tasks_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::guard
