#pragma once

#include <condition_variable>
#include <deque>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "runtime/protocol_stack.h"
#include "runtime/status_question.h"

namespace plait {

// Answers the questions of `plait status` about this rank. It writes a report at once. Python's
// stacks and the trace take long, so a thread ("plait-status") that starts with the first such
// question answers those.
class StatusResponder {
 public:
  // Borrows `loop`.
  explicit StatusResponder(Loop& loop) : loop_(loop) {}
  StatusResponder(const StatusResponder&) = delete;
  StatusResponder& operator=(const StatusResponder&) = delete;
  ~StatusResponder() { stop(); }

  // Callers of these three hold the event loop's lock.

  // Borrows `stack`, whose world has formed, until stop().
  void set_stack(ProtocolStack& stack) { stack_ = &stack; }
  // The report for a client on this host, which lists more than the one that answer() gives.
  std::string full_report() const;
  // Calls `reply` once, now or later, unless stop() comes first.
  void answer(const StatusQuestion& question, StatusReply reply);

  // Joins the thread. The loop's lock must not be held, and answer() must not be called afterwards.
  void stop();

 private:
  struct Task {
    StatusQuestion question;
    StatusReply reply;
    ProtocolStack* stack;
  };

  void run();
  std::optional<Task> next_task();
  std::string trace_page(const Task& task);

  Loop& loop_;
  ProtocolStack* stack_ = nullptr;  // Guarded by the loop's lock. Null while the rank starts.
  std::thread thread_;              // Started under the loop's lock.

  Mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Task> tasks_ PLAIT_GUARDED_BY(mutex_);
  bool stopping_ PLAIT_GUARDED_BY(mutex_) = false;

  // The copy of the trace that is being fetched, if any. Only the thread uses these.
  std::vector<std::string> pages_;
  uint64_t token_ = 0;
  Time pages_expire_ = kNever;
};

}  // namespace plait
