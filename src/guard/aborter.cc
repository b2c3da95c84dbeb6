// Probes devices, aborts communicators, and ends a process that stays stuck.

#include "guard/aborter.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/thread.h"
#include "guard/report.h"

namespace plait::guard {
namespace {

constexpr Seconds kAbortWait{5};

// Polls, since neither a device nor a backend can be waited for with a timeout.
bool becomes_true(const std::function<bool()>& condition, Seconds timeout) {
  const Time deadline = deadline_after(SystemClock().now(), timeout);
  while (!condition()) {
    if (SystemClock().now() >= deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

void warn_of_errors(const std::function<void()>& body) {
  try {
    body();
  } catch (...) {
    warn("the guard could not act: " + describe_cause(std::current_exception()));
  }
}

}  // namespace

void Aborter::run(std::function<void()> body) {
  const ScopedLock lock(mutex_);
  if (closed_) return;
  std::erase_if(tasks_, [](Task& task) {
    if (*task.done) task.thread.join();
    return !task.thread.joinable();
  });
  tasks_.reserve(tasks_.size() + 1);
  auto done = std::make_shared<std::atomic<bool>>(false);
  const auto finish = [body = std::move(body), done] {
    warn_of_errors(body);
    *done = true;
  };
  tasks_.push_back({start_thread("plait-guard", finish), done});
}

bool Aborter::poll_devices(Seconds grace_period) const {
  try {
    const std::function<bool()> finished = options_.mark_devices();
    return becomes_true([&] { return closed_ || finished(); }, grace_period);
  } catch (const std::exception& error) {
    warn(str_format("the guard could not ask a device for its state: {}", error.what()));
    return true;  // A device that has failed holds nothing up.
  }
}

// A thread that waits for a stuck device may hold a lock of the driver's, as when CUDA loads a
// kernel. Then a question to that device blocks too, so another thread asks it.
bool Aborter::devices_finish(Seconds grace_period) {
  const auto finished = std::make_shared<std::atomic<bool>>(false);
  try {
    run([this, grace_period, finished] { *finished = poll_devices(grace_period); });
  } catch (const std::exception&) {  // No thread could start.
    return poll_devices(grace_period);
  }
  return becomes_true([&] { return closed_ || *finished; }, grace_period);
}

void Aborter::probe_devices(Seconds grace_period, std::function<void(bool)> done) {
  run([this, grace_period, done = std::move(done)] { done(devices_finish(grace_period)); });
}

void Aborter::abort_groups(Seconds grace_period, const std::vector<uint64_t>& groups,
                           const std::function<bool()>& is_stuck, const std::string& report) {
  ++aborts_;
  const std::shared_ptr<void> counted(nullptr, [this](void*) { --aborts_; });
  run([this, counted, grace_period, groups, is_stuck, report] {
    // An optimiser's step may be queued behind a sound call, and must not get its aborted result.
    devices_finish(grace_period);
    // Each abort has a thread, since NCCL's of one communicator may wait for that of another.
    std::atomic<size_t> aborting = groups.size();
    std::vector<std::thread> threads;
    threads.reserve(groups.size());
    const auto abort = [&](uint64_t group) {
      warn_of_errors([&] { options_.abort(group); });
      --aborting;
    };
    warn_of_errors([&] {
      for (const uint64_t group : groups) {
        threads.push_back(start_thread("plait-guard", [&abort, group] { abort(group); }));
      }
    });
    if (!becomes_true([&] { return aborting == 0 && !is_stuck(); }, kAbortWait)) {
      print_report(report +
                   "\n  this rank ends, since it is stuck in a backend that did not abort");
      ::_exit(1);
    }
    for (std::thread& thread : threads) thread.join();
  });
}

void Aborter::await_aborts() const {
  while (!becomes_true([this] { return aborts_ == 0; }, kAbortWait)) continue;
}

void Aborter::close() {
  ScopedLock lock(mutex_);
  closed_ = true;
  std::vector<Task> tasks = std::exchange(tasks_, {});
  lock.unlock();
  for (Task& task : tasks) task.thread.join();
}

}  // namespace plait::guard
