// Answers the questions of `plait status` about this rank, and keeps the slow ones off the loop's
// thread. `mutex_` guards the queue between the two threads.

#include "runtime/status_responder.h"

#include <utility>

#include "base/json.h"
#include "base/thread.h"
#include "runtime/live_trace.h"
#include "runtime/status_report.h"

namespace plait {
namespace {

// The reports of all other hosts' ranks pass through one rank, so they are the shorter ones.
constexpr size_t kFullListBytes = 50 << 10;
constexpr size_t kRelayedListBytes = 8 << 10;
constexpr size_t kMaxQueuedQuestions = 8;
// The copy of the trace is dropped if nobody asks for a page for this long.
constexpr Duration kPagesLifetime = std::chrono::seconds(30);

std::string error_answer(std::string_view reason) {
  return str_format(R"({{"error":{}}})", json_string(reason));
}

}  // namespace

std::string StatusResponder::full_report() const {
  return status_report(loop_, stack_, kFullListBytes);
}

void StatusResponder::answer(const StatusQuestion& question, StatusReply reply) {
  loop_.assert_held();
  if (question.topic == StatusQuestion::Topic::report) {
    return reply(status_report(loop_, stack_, kRelayedListBytes));
  }
  try {
    if (!thread_.joinable()) thread_ = start_thread("plait-status", [this] { run(); });
  } catch (const Error&) {
    return reply(error_answer(describe_cause(std::current_exception())));
  }
  ScopedLock lock(mutex_);
  if (tasks_.size() == kMaxQueuedQuestions) {
    lock.unlock();
    return reply(error_answer("it has too many questions to answer"));
  }
  tasks_.push_back({question, std::move(reply), stack_});
  changed_.notify_one();
}

void StatusResponder::stop() {
  {
    const ScopedLock lock(mutex_);
    stopping_ = true;
    changed_.notify_one();
  }
  if (thread_.joinable()) thread_.join();
}

// Nothing once the thread must end.
std::optional<StatusResponder::Task> StatusResponder::next_task() {
  const ScopedLock lock(mutex_);
  while (!stopping_ && tasks_.empty()) {
    if (pages_.empty()) {
      changed_.wait(mutex_);
    } else if (changed_.wait_until(mutex_, pages_expire_) == std::cv_status::timeout) {
      pages_.clear();
    }
  }
  if (stopping_) return std::nullopt;
  Task task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

void StatusResponder::run() {
  while (const std::optional<Task> task = next_task()) {
    try {
      std::string json = task->question.topic == StatusQuestion::Topic::stacks ? stacks_report()
                                                                               : trace_page(*task);
      loop_.locked_noexcept([&] { task->reply(std::move(json)); });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the rank shows as silent.
    }
  }
}

std::string StatusResponder::trace_page(const Task& task) {
  if (task.stack == nullptr) return error_answer("it is still starting");
  if (!task.stack->trace().on()) return R"({"off":true})";
  const StatusQuestion& question = task.question;
  if (question.page == 0 && (question.token != token_ || pages_.empty())) {
    pages_.clear();
    pages_ = trace_pages(*task.stack);
    token_ = question.token;
  }
  if (question.token != token_ || question.page >= pages_.size()) {
    return error_answer("its copy of the trace has expired, or another has replaced it");
  }
  pages_expire_ = loop_.now() + kPagesLifetime;
  const bool more = question.page + 1 < pages_.size();
  std::string json = str_format(R"({{"more":{},"events":[{}]}})", more, pages_[question.page]);
  if (!more) pages_.clear();
  return json;
}

}  // namespace plait
