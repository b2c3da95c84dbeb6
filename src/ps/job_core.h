#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "plait/mutex.h"
#include "ps/checkpoint/worker_tables.h"
#include "ps/client/client.h"
#include "ps/roles.h"
#include "ps/server/server.h"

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

  // Takes the call lock, and returns `body(client)`. Throws if this rank is no worker, or if the
  // job has closed or failed. `call` names the user's call in errors and in `plait status`.
  template <typename Body>
  auto with_client(const char* call, Body&& body) {
    const CallLock call_lock(*this, call);
    if (!client_) throw_wrong_role(call, "workers");
    channel_->throw_if_failed();
    return client_->as_call(call, body);
  }
  uint64_t steps() const { return client_ ? client_->steps() : 0; }
  Seconds timeout() const { return timeout_.load(); }
  void set_timeout(Seconds timeout);

  void serve();
  void barrier();
  void close();
  void abort();

  // Immutable once join() has returned. Job's methods of the same names explain them.
  const Roles roles;
  bool is_server = false;
  bool is_worker = false;
  int index = 0;
  std::vector<std::string> addresses;
  std::vector<int> pids;
  std::optional<Group> server_group;
  std::optional<Group> worker_group;

  WorkerTables tables;  // Use it only inside with_client().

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

  JobCore(const Group& group, const JobOptions& options);
  ~JobCore();
  static void destroy(JobCore* core);
  void start(const Group& group, const JobOptions& options);
  [[noreturn]] void throw_wrong_role(const char* call, const char* role) const;
  void start_server_thread();
  void lock(const char* call) PLAIT_ACQUIRE(mutex_);
  void unlock() PLAIT_RELEASE(mutex_);
  void close_gracefully() PLAIT_REQUIRES(mutex_);
  void tear_down() PLAIT_REQUIRES(mutex_);

  const std::shared_ptr<Runtime> runtime_;
  const MemberIndex rank_;  // In the group that was passed to join().
  std::atomic<Seconds> timeout_;
  std::optional<JobChannel> channel_;  // Empty on a rank that is neither server nor worker.
  std::optional<Client> client_;

  Mutex mutex_;                               // The call lock. It also guards the Client's state.
  EventCount unlocked_;                       // Notified whenever mutex_ is released.
  std::atomic<std::thread::id> lock_holder_;  // Detects a call from a callback or signal handler.
  // Run only by server_thread_ while that exists, and otherwise under the call lock.
  std::optional<Server> server_;
  std::thread server_thread_ PLAIT_GUARDED_BY(mutex_);
  std::exception_ptr server_error_;  // Written by server_thread_ before it sets server_ended_.
  std::atomic<bool> server_ended_{false};
  bool closed_ PLAIT_GUARDED_BY(mutex_) = false;
  // A call has thrown or caused the job's failure, so close() need not throw it again.
  std::atomic<bool> failure_known_{false};
};

}  // namespace plait::ps
