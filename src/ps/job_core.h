#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "plait/mutex.h"
#include "ps/client.h"
#include "ps/roles.h"
#include "ps/server.h"

namespace plait::ps {

// What the copies of a Job and its tables share: one rank's groups, server and client.
class Member {
 public:
  // Waits for all members of `group`.
  static std::shared_ptr<Member> join(const Group& group, const JobOptions& options);

  // Calls `body(client)` under the lock. Throws unless this is an open worker.
  template <typename Body>
  auto work(const char* call, Body&& body) {
    const Entry entry(*this, call);
    if (!client_) refuse(call, "workers");
    link_->throw_if_failed();
    return client_->as_call(call, body);
  }
  uint64_t steps() const { return client_ ? client_->steps() : 0; }
  Seconds timeout() const { return timeout_.load(); }
  void set_timeout(Seconds timeout);
  Trace* trace() const { return link_->trace(); }

  void serve();
  void barrier();
  void close();
  void abort();

  const Roles roles;
  bool is_server = false;
  bool is_worker = false;
  int index = 0;
  std::vector<std::string> addresses;
  std::vector<int> pids;
  std::optional<Group> server_group;
  std::optional<Group> worker_group;

 private:
  // Holds the lock for one call.
  class PLAIT_SCOPED_CAPABILITY Entry {
   public:
    // Throws if the job is closed, unless `call` is null.
    Entry(Member& member, const char* call) PLAIT_ACQUIRE(member.mutex_);
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() PLAIT_RELEASE();

   private:
    Member& member_;
    const int exceptions_ = std::uncaught_exceptions();
  };

  Member(const Group& group, const JobOptions& options);
  ~Member();
  static void release(Member* member);
  void start(const Group& group, const JobOptions& options);
  [[noreturn]] void refuse(const char* call, const char* role) const;
  void start_server_thread() PLAIT_REQUIRES(mutex_);
  void lock(const char* call) PLAIT_ACQUIRE(mutex_);
  void unlock() PLAIT_RELEASE(mutex_);
  void finish() PLAIT_REQUIRES(mutex_);
  void leave() PLAIT_REQUIRES(mutex_);

  const std::shared_ptr<Runtime> runtime_;
  const Rank rank_;
  std::atomic<Seconds> timeout_;
  std::optional<Link> link_;
  std::optional<Client> client_;

  Mutex mutex_;  // Held for a whole call. It also guards the client's calls.
  Bell unlocked_;
  std::atomic<std::thread::id> holder_;
  std::optional<Server> server_;  // Its thread's if it has one, and else guarded by the lock.
  std::thread server_thread_ PLAIT_GUARDED_BY(mutex_);
  std::exception_ptr server_error_;  // Set before the next.
  std::atomic<bool> server_ended_{false};
  bool closed_ PLAIT_GUARDED_BY(mutex_) = false;
  std::atomic<bool> failure_known_{false};  // A call has thrown the job's failure, or caused it.
};

}  // namespace plait::ps
