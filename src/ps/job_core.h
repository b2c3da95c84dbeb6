#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "plait/mutex.h"
#include "ps/blocking_client.h"
#include "ps/blocking_server.h"
#include "ps/checkpoint/worker_tables.h"
#include "ps/replacements.h"
#include "ps/roles.h"

namespace plait::ps {

// One rank's part in a parameter-server job: its groups, its Client if it is a worker, and its
// Server if it is a server. All copies of a Job and of its tables share it.
//
// Any thread may call it. `mutex_`, the "call lock", is held for the whole of each blocking call,
// so those run one at a time; abort() does without it. It is taken before the event loop's lock. A
// server runs inside serve(), barrier() or close(), except in the colocated layout, where a rank
// may both work and serve. There it runs on its own thread, without the call lock.
class JobCore {
 public:
  // Waits for all members of `group`.
  static std::shared_ptr<JobCore> join(const Group& group, const JobOptions& options);

  // Both take the call lock, and throw if this rank is no worker, or if the job has closed or
  // failed. `call` names the user's call in errors and in `plait status`.
  //
  // Returns `body(client)`, which must not send or wait.
  template <typename Body>
  auto with_client(const char* call, Body&& body) {
    const CallLock call_lock(*this, call);
    return body(require_client(call).client());
  }
  // Runs the coroutine that `start(client)` gives, and returns its result.
  template <typename Start>
  auto run(const char* call, Start&& start) {
    const CallLock call_lock(*this, call);
    return require_client(call).run(call, start);
  }
  uint64_t steps() const { return client_ ? client_->client().steps() : 0; }
  Seconds timeout() const { return timeout_.load(); }
  void set_timeout(Seconds timeout);

  void serve();
  void barrier();
  void close();
  void abort();

  // Immutable once join() has returned. Job's methods of the same names explain them.
  const Isa isa;
  Roles roles;
  bool is_replacement = false;
  bool is_server = false;
  bool is_worker = false;
  int index = 0;
  std::vector<std::string> addresses;
  std::vector<int> pids;
  std::optional<Group> server_group;
  std::optional<Group> worker_group;

  WorkerTables tables;  // Use it only inside run() or with_client().

 private:
  // Holds the call lock for one call.
  class PLAIT_SCOPED_CAPABILITY CallLock {
   public:
    // Throws if the job is closed. close() itself passes a null `call`, which skips that check.
    CallLock(JobCore& core, const char* call) PLAIT_ACQUIRE(core.mutex_);
    CallLock(const CallLock&) = delete;
    CallLock& operator=(const CallLock&) = delete;
    ~CallLock() PLAIT_RELEASE();

   private:
    JobCore& core_;
    const int exceptions_ = std::uncaught_exceptions();
  };

  explicit JobCore(const Group& group);
  ~JobCore();
  static void destroy(JobCore* core);
  void start(const Group& group, const JobOptions& options);
  void start_as_replacement(const Group& world, const JobInfo& info);
  void start_roles(JobChannel& channel);
  BlockingClient& require_client(const char* call) PLAIT_REQUIRES(mutex_);
  [[noreturn]] void throw_wrong_role(const char* call, const char* role) const;
  void start_server_thread();
  void lock(const char* call) PLAIT_ACQUIRE(mutex_);
  void unlock() PLAIT_RELEASE(mutex_);
  void close_gracefully() PLAIT_REQUIRES(mutex_);
  void await_server_thread();
  void stop_threads() PLAIT_REQUIRES(mutex_);
  void tear_down() PLAIT_REQUIRES(mutex_);

  const std::shared_ptr<Runtime> runtime_;
  const MemberIndex rank_;  // In the group that was passed to join().
  std::atomic<Seconds> timeout_;
  std::optional<JobChannel> channel_;  // Empty on a rank that is neither server nor worker.
  std::optional<BlockingClient> client_;

  Mutex mutex_;                               // The call lock. It also guards the Client's state.
  EventCount unlocked_;                       // Notified whenever mutex_ is released.
  std::atomic<std::thread::id> lock_holder_;  // Detects a call from a callback or signal handler.
  // Run only by server_thread_ while that exists, and otherwise under the call lock.
  std::optional<BlockingServer> server_;
  std::optional<Replacements> replacements_ PLAIT_GUARDED_BY(mutex_);
  std::thread server_thread_ PLAIT_GUARDED_BY(mutex_);
  std::exception_ptr server_error_;  // Written by server_thread_ before it sets server_ended_.
  std::atomic<bool> server_ended_{false};
  bool closed_ PLAIT_GUARDED_BY(mutex_) = false;
  // A call has thrown or caused the job's failure, so close() need not throw it again.
  std::atomic<bool> failure_known_{false};
};

}  // namespace plait::ps
