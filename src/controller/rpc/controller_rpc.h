#pragma once

#include <atomic>
#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/failure.h"
#include "cluster/messenger.h"
#include "controller/rpc/rpc_message.h"
#include "transport/byte_stream.h"

namespace plait {

// A request that the controller has issued, and the responses so far. The event loop's lock guards
// it, but `results` never changes once all workers have answered.
struct PendingRpc {
  uint64_t number = 0;  // Counts up from 1.
  std::string name;     // For error messages.
  std::vector<Rank> ranks;
  std::vector<Values> results;  // In the order of `ranks`.

  std::optional<Failure> loss;     // A rank is gone, or the context has closed.
  std::vector<Rank> failed;        // Those on which the instruction failed. Ascending.
  std::string failed_instruction;  // These two are from the first error to arrive.
  std::string failure_text;
  bool sent = true;  // False if no worker got it. It never changes once the request is returned.
  std::atomic<bool> reported{false};  // The next cluster_sync() need not throw its error.

  // Changed with release order, so that waiting threads read them without the lock.
  std::atomic<size_t> unanswered{0};
  std::atomic<bool> has_error{false};

  bool all_answered() const { return unanswered.load(std::memory_order_acquire) == 0; }
  bool done() const { return all_answered() || has_error.load(std::memory_order_acquire); }
  // Null unless `has_error`.
  std::exception_ptr error() const;
};

// Remote calls from the controller to its workers: rank 0 sends requests, and each worker responds
// to its requests in order. The messages belong to no group, so a worker may idle for ever and the
// loss of one worker spares the others. The loop's lock guards it, and callers hold that lock
// unless a function says otherwise.
class ControllerRpc final : private GroupMailbox, private Loop::Pollable {
 public:
  enum class Role : uint8_t { none, controller, worker };
  // How far the controller is in replacing workers.
  enum class Phase : uint8_t {
    open,
    replacing,  // A thread is in Controller::replace().
    paused,     // That thread alone may issue requests.
    moved,      // The controller has gone on in another world, and ignores responses here.
  };
  // What the controller takes along to that world.
  struct History {
    uint64_t issued;
    std::vector<std::shared_ptr<PendingRpc>> failed;
  };
  static constexpr Rank kController = 0;

  explicit ControllerRpc(Messenger& messenger);
  ~ControllerRpc() override;

  // Needs no lock.
  Role role() const { return role_.load(std::memory_order_relaxed); }
  void set_role(Role role);
  // Fails all that is pending, and all that follows.
  void cancel(const Failure& failure);

  // The controller's side.

  std::vector<Rank> all_workers() const;
  bool has_issued() const { return issued_ != 0; }
  // Queues `message` for the workers `ranks`. Never blocks, even if a backlog is full().
  std::shared_ptr<PendingRpc> issue(std::string name, const RpcMessage& message,
                                    std::vector<Rank> ranks);
  // A request that has failed with `loss`, and that no worker gets.
  std::shared_ptr<PendingRpc> refuse(std::string name, Failure loss);
  // Those of `ranks` whose backlog of unanswered requests is full.
  std::vector<Rank> full(const std::vector<Rank>& ranks) const;
  // Changes whenever a full backlog gets room, and with the phase. Needs no lock.
  uint64_t room_epoch() const { return room_epoch_.load(std::memory_order_acquire); }
  // The error of the oldest failed request that has not been reported. Forgets the others.
  std::exception_ptr take_failure();
  // The controller's wait for a request's responses, or for the `late` workers, each of which must
  // have unanswered requests.
  WaitReport describe_wait(const PendingRpc& pending) const;
  WaitReport describe_wait(const std::string& name, std::vector<Rank> late) const;

  Phase phase() const { return phase_; }
  void set_phase(Phase phase);
  // Leaves out the requests that failed because a worker was lost: its replacement settles those.
  History history() const;
  void continue_from(History history);
  // Sends `commit` to the `survivors`, who must have answered everything, and fails what the other
  // workers have not answered.
  void commit(const std::vector<Rank>& survivors);

  // A worker's side.

  bool has_request() const { return !requests_.empty(); }
  // Whether take_request() or ending() has something. Needs no lock.
  bool has_request_or_end() const { return has_request_or_end_.load(std::memory_order_acquire); }
  // Why no further request will come. Requests that are still queued are dropped, unless the
  // controller's end was `intended`.
  struct Ending {
    Failure failure;
    bool intended;  // The controller left on purpose, rather than dying or becoming unreachable.
  };
  const std::optional<Ending>& ending() const { return ending_; }
  // The oldest queued request, if there is one. Each gets one answer(), in the same order.
  std::optional<RpcMessage::Contents> take_request();
  void answer(const RpcMessage& message) { send(kController, message); }
  // Whether the transport has taken all messages. Needs no lock.
  bool flushed() const { return flushed_.load(std::memory_order_acquire); }

 private:
  // One worker's unanswered requests, the oldest first.
  struct Backlog {
    struct Entry {
      std::shared_ptr<PendingRpc> pending;
      size_t index;  // Of the worker in `pending->ranks`.
      size_t size_bytes;
    };
    std::deque<Entry> entries;
    size_t size_bytes = 0;
    bool full = false;  // From a high water mark until it has halved.
  };

  void on_message(ProcessId sender, MessageKind kind, Reader& body) override;
  void on_departures(std::span<const Rank> ranks) override;
  bool poll() override;
  void tick(Time now) override;
  Topics topics() const override;

  void send(ProcessId to, const RpcMessage& message);
  void on_complete(ProcessId sender, RpcMessage::Contents contents);
  void on_response(ProcessId worker, RpcMessage::Contents response);
  bool awaits(const PendingRpc& pending, ProcessId worker) const;
  void finish_oldest(ProcessId worker);
  void fail_backlog(ProcessId worker, const Failure& failure);
  void record_error(const std::shared_ptr<PendingRpc>& pending);
  std::optional<Failure> loss_of(ProcessId rank) const;

  Messenger& messenger_;
  std::atomic<Role> role_{Role::none};
  std::optional<Failure> cancelled_;
  std::map<Rank, StreamSender<RpcMessage>> outgoing_;  // Has no empty entries.
  std::map<Rank, StreamReceiver<RpcMessage>> incoming_;
  std::atomic<bool> flushed_{true};

  // The controller's side.
  Phase phase_ = Phase::open;
  uint64_t issued_ = 0;
  std::map<Rank, Backlog> backlogs_;  // Has no empty entries.
  std::atomic<uint64_t> room_epoch_{0};
  std::vector<std::shared_ptr<PendingRpc>> failed_rpcs_;
  // Requests whose error is held back, and until when; see on_response(). The oldest first.
  std::deque<std::pair<Time, std::weak_ptr<PendingRpc>>> held_errors_;

  // A worker's side.
  std::deque<RpcMessage::Contents> requests_;
  std::optional<Ending> ending_;
  std::atomic<bool> has_request_or_end_{false};
};

}  // namespace plait
