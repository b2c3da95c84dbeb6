#include "job.h"

#include <plait/mutex.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <vector>

#include "interpreter.h"
#include "rendezvous.h"

namespace plait::adapter {
namespace {

// Process-wide, like the interpreter whose exit it serves.
Mutex open_jobs_mutex;
std::vector<std::weak_ptr<Job>> open_jobs PLAIT_GUARDED_BY(open_jobs_mutex);

// plait._core gives the options hooks that serve its own calls too, and a context to share with.
void complete_options(ContextOptions& options) {
  const pybind11::gil_scoped_acquire gil;
  pybind11::module_::import("plait._sharing")
      .attr("complete_options")(pybind11::capsule(&options, "plait.ContextOptions"));
}

}  // namespace

std::shared_ptr<Job> Job::open(c10d::Store& store, Rank rank, int size, Milliseconds timeout) {
  const WithoutGil unlocked;
  ContextOptions options{.rank = rank,
                         .size = size,
                         .timeout = timeout,
                         .check_interrupt = check_signals,
                         .call_site = call_site,
                         .store = meeting_place(store)};
  complete_options(options);
  auto job = translating(timeout, [&] { return std::make_shared<Job>(Context(options)); });
  const ScopedLock lock(open_jobs_mutex);
  std::erase_if(open_jobs, [](const std::weak_ptr<Job>& other) { return other.expired(); });
  open_jobs.push_back(job);
  return job;
}

void Job::close_all() {
  ScopedLock lock(open_jobs_mutex);
  const std::vector<std::weak_ptr<Job>> jobs = open_jobs;
  lock.unlock();
  for (const std::weak_ptr<Job>& weak : jobs) {
    if (const std::shared_ptr<Job> job = weak.lock()) job->close();
  }
}

Job::Job(Context context) : context_(std::move(context)), pid_(getpid()) {}

bool Job::in_forked_child() const { return getpid() != pid_; }

void Job::close() const {
  if (in_forked_child()) return;
  const WithoutGil unlocked;
  context_.close();
}

}  // namespace plait::adapter
