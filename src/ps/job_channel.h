#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "base/blocking_wait.h"
#include "base/buffer_pool.h"
#include "ps/protocol.h"
#include "runtime/group_handle.h"

namespace plait::ps {

const Process& process_of(const Group& group, MemberIndex member);

// A send or receive that is under way. It has no deadline of its own. Any thread may poll it.
class Transfer {
 public:
  explicit Transfer(std::shared_ptr<const Completion> completion)
      : completion_(std::move(completion)) {}

  bool ended() const { return completion_->done.load(std::memory_order_acquire); }
  // Like ended(), but throws if the transfer has failed.
  bool succeeded() const {
    if (!ended()) return false;
    if (completion_->failure) completion_->failure->raise();
    return true;
  }

 private:
  std::shared_ptr<const Completion> completion_;
};

// Sends, receives and waits in the group of a parameter-server job's servers and workers. The job
// has failed when that group has. The object is immutable, and the group's state is guarded by the
// event loop's lock, which the methods take themselves. So a rank's client and server may use it on
// two threads.
class JobChannel {
 public:
  JobChannel(Group group, std::vector<Rank> server_members, std::vector<Rank> worker_members)
      : servers(std::move(server_members)),
        workers(std::move(worker_members)),
        group_(std::move(group)) {}

  // The member index of each server and each worker.
  const std::vector<Rank> servers;
  const std::vector<Rank> workers;

  // Both return at once, and keep the buffer alive until the transfer has ended.
  Transfer send(const Buffer& buffer, MemberIndex member, Tag tag) const;
  Transfer recv(const Buffer& buffer, MemberIndex member, Tag tag) const;

  bool shares_memory_with(MemberIndex member) const;
  // Maps `size_bytes` at `shared`, in the memory of a member on this host. The Buffer keeps the
  // mapping alive. Returns nothing if the member's process has ended.
  std::optional<Buffer> map(MemberIndex member, const SharedBuffer& shared,
                            size_t size_bytes) const;

  // Blocks until `done`, as a BlockingWait, which warns and shows in `plait status`. A timeout or
  // an interrupt fails the job, and is thrown. `describe` runs under the loop's lock.
  void await(Seconds timeout, const std::function<bool()>& done,
             const BlockingWait::Describe& describe) const;
  // Blocks without a BlockingWait, for waits that the Server reports itself. Returns true once
  // `done` holds, and false at `deadline`.
  bool wait(Loop::Waiter& waiter, const std::function<bool()>& done, Time deadline) const {
    return waiter.wait(done, deadline, [this] { check_interrupt(); });
  }
  // On Ctrl-C, fails the job and throws.
  void check_interrupt() const;

  // These three fail the job on all ranks, unless it has failed before. give_up() is for a catch
  // block, and uses the exception that is being handled.
  void fail_and_throw(const Failure& failure) const;
  void abort() const noexcept;
  void give_up() const noexcept { core().give_up(); }
  bool has_failed() const noexcept;
  void throw_if_failed() const;

  const Group& group() const { return group_; }
  GroupCore& core() const { return GroupHandle::of(group_).core(); }
  Runtime& runtime() const { return *GroupHandle::of(group_).runtime(); }
  Loop& loop() const { return runtime().loop(); }
  Trace* trace() const { return &runtime().stack().trace(); }

 private:
  Transfer begin_transfer(Operation operation, const Buffer& buffer, MemberIndex member,
                          Tag tag) const;

  Group group_;
};

}  // namespace plait::ps
