#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/blocking_wait.h"
#include "base/buffers.h"
#include "base/failure.h"
#include "base/loop.h"
#include "base/trace.h"
#include "collective/completion.h"
#include "plait/group.h"
#include "ps/protocol.h"

namespace plait {
class Runtime;
struct Process;
}  // namespace plait

namespace plait::ps {

const Process& process_of(const Group& group, Rank member);

// A send or receive that is under way. It has no deadline.
class Transfer {
 public:
  explicit Transfer(std::shared_ptr<const Completion> completion)
      : completion_(std::move(completion)) {}

  bool ended() const { return completion_->done.load(std::memory_order_acquire); }
  // Throws if it has failed.
  bool succeeded() const {
    if (!ended()) return false;
    if (completion_->failure) completion_->failure->raise();
    return true;
  }

 private:
  std::shared_ptr<const Completion> completion_;
};

// The group of all servers and workers, as both sides use it. Peers are members of that group.
class Link {
 public:
  Link(Group group, std::vector<Rank> server_peers, std::vector<Rank> worker_peers);

  const std::vector<Rank> servers;
  const std::vector<Rank> workers;

  // Both return at once, and keep the buffer until they have ended.
  Transfer send(const Buffer& buffer, Rank peer, Tag tag) const;
  Transfer recv(const Buffer& buffer, Rank peer, Tag tag) const;

  // Whether it shares memory with this process.
  bool is_near(Rank peer) const;
  // Memory of such a peer. Nothing if it has ended.
  std::optional<Buffer> map(Rank peer, const SharedBuffer& place, size_t size_bytes) const;

  // Moves messages until `done`. The timeout ends the job, and is thrown; so is an interrupt.
  // `describe` runs under the loop's lock.
  void await(Seconds timeout, const std::function<bool()>& done,
             const BlockingWait::Describe& describe) const;
  // The same for a thread whose wait the server registers; false at `deadline`.
  bool wait(Loop::Waiter& waiter, const std::function<bool()>& done, Time deadline) const;
  void check_interrupt() const;
  // Ends the job for all ranks, unless it has failed before.
  void fail(const Failure& failure) const noexcept;
  void abort() const noexcept;
  // The same with the exception that is being handled.
  void give_up() const noexcept;
  bool has_failed() const noexcept;
  void throw_if_failed() const;

  // Their ranks in the world.
  std::vector<Rank> ranks_of(std::span<const Rank> peers) const;

  const Group& group() const { return group_; }
  Runtime& runtime() const;
  Loop& loop() const;
  Trace* trace() const;

 private:
  Group group_;
};

}  // namespace plait::ps
