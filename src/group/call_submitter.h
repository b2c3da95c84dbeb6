#pragma once

#include <memory>
#include <optional>

#include "engine/scheduler.h"
#include "group/pending_calls.h"

namespace plait {

class GroupCore;

// Takes a program's calls into a group, and orders them after the engine's instructions that use
// their arrays. Any thread may use it, without holding the event loop's lock: its own fields never
// change, and it takes that lock to add a call to the group's PendingCalls.
class CallSubmitter {
 public:
  using Timeout = std::optional<Seconds>;  // Without one, the group's timeout applies.
  // How the caller of a send or receive waits for it.
  enum class Waiting : uint8_t {
    at_once,
    later,  // The engine is told of it. The timeout starts with Completion::start_waiting().
  };

  explicit CallSubmitter(GroupCore& group);

  // Runs a collective without a key, blocks until it has ended, and throws its error. It may move
  // from `call`. Returns false, having done nothing, if the engine stream on which such collectives
  // run in turn is busy, or an instruction uses the call's arrays.
  bool try_call(Call& call, Timeout timeout);

  // These three return at once. submit() is for a collective that members match by its position,
  // submit_keyed() for one that they match by a key, and submit_transfer() for a send or receive.
  // The last two throw ArgumentError beyond kMaxPendingCalls. A caller that leaves `call_site`
  // unset must go on to give_call_site_when_needed().
  std::shared_ptr<Completion> submit(Call call, Timeout timeout, CallSite call_site = "");
  // As submit(), for a small call that its caller will probably wait for soon. On one host the
  // calling thread runs it for as long as the peers keep up, and returns null if it has succeeded.
  // The rest of the call is left for the caller's wait. The loop's thread takes it over only if the
  // caller does not wait within Loop::kHandOverDelay.
  std::shared_ptr<Completion> submit_small(Call call, Timeout timeout);
  // `blocking` says that the caller waits at once. The engine is not told of such a call, unless
  // the call must wait for an instruction.
  std::shared_ptr<Completion> submit_keyed(KeyedRequest request, Timeout timeout, bool blocking,
                                           CallSite call_site = "");
  std::shared_ptr<Completion> submit_transfer(Call call, Rank peer, int64_t tag, Timeout timeout,
                                              Waiting waiting, CallSite call_site = "");

  // The caller holds the loop's lock. Registers the request as a pending operation of the group,
  // for timeouts and warnings, and returns true. If the group has failed, it ends the request with
  // that failure and returns false.
  bool accept(Request& request, Timeout timeout);

 private:
  bool try_enter(const Call& call);
  CollectiveRoutine run_while_peers_keep_up(Call& call);
  void hand_to_loop(const std::shared_ptr<Request>& request,
                    std::optional<CollectiveRoutine>& routine, Timeout timeout);
  detail::CallAccesses accesses_of(const Request& request, bool is_ordered) const;
  void check_room() const;
  template <typename Kind, typename Post>
  std::shared_ptr<Completion> submit_unordered(Kind request, HeldCalls::QueueKey queue,
                                               Timeout timeout, bool blocking, Post post);
  void release_when_clear(std::shared_ptr<HeldCalls::Held> held,
                          std::shared_ptr<Completion> completion, Operation operation,
                          const detail::CallAccesses& accesses);

  GroupCore& group_;
  const GroupServices& services_;
  PendingCalls& calls_;
  detail::Scheduler& scheduler_;
};

}  // namespace plait
