#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "base/ids.h"
#include "base/loop.h"
#include "cluster/protocol.h"

namespace plait {

// Receives the messages of one group, under the event loop's lock.
class GroupMailbox {
 public:
  virtual ~GroupMailbox() = default;
  // `body` is valid during the call only. Throws Error if the message is malformed; the transport
  // then drops its sender.
  virtual void on_message(ProcessId sender, MessageKind kind, Reader& body) = 0;
  // Those ranks of the job have departed: they have exited, died or become unreachable. All ranks
  // of an unreachable host come in one call.
  virtual void on_departures(std::span<const Rank> /*ranks*/) {}
};

// Routes each message to the GroupMailbox of its group. It also queues the messages that cannot be
// delivered at once: those that arrive before their group is open on this rank, and those that this
// rank sends to itself. Callers hold the event loop's lock, which guards it.
class Mailboxes final : private Loop::Pollable {
 public:
  explicit Mailboxes(Loop& loop) : loop_(loop) {}
  ~Mailboxes() override { loop_.remove(*this); }

  // Borrows `mailbox` until detach(). A group is "open" on this rank while it has a mailbox.
  void attach(GroupId group, GroupMailbox& mailbox) { mailboxes_[group] = &mailbox; }
  void detach(GroupId group) { mailboxes_.erase(group); }
  // Null if the group has no mailbox.
  GroupMailbox* find(GroupId group) const;
  // The open groups. A copy, since groups may open or close while the caller goes through the list.
  std::vector<GroupId> groups() const;

  // Calls the group's mailbox. If there is none, keeps or drops the message; see expect_groups().
  void deliver(ProcessId sender, const Envelope& envelope, Bytes body);
  // Calls every mailbox's on_departures().
  void deliver_departures(std::span<const Rank> ranks) const;

  // Queues a message from this rank to itself for the loop's next turn, so that the sender's
  // handler is not re-entered. Copies `head` and `body`, which arrive joined as the message's body.
  void send_to_self(ProcessId self, const Envelope& envelope, Bytes head, Bytes body);
  bool has_messages_to_self() const { return !to_self_.empty(); }

  // Other members may learn of a new group first and write to it. So while this rank waits for any
  // group to form, GroupResolver sets `expect`, and messages without a mailbox are kept. At other
  // times they are for closed groups, so false drops them, and those kept so far.
  void expect_groups(bool expect);
  // Delivers what was kept for `group`, in order of arrival. Call it after attach().
  void deliver_early(GroupId group);

 private:
  struct QueuedMessage {
    ProcessId sender;
    Envelope envelope;
    std::vector<std::byte> body;
  };

  bool poll() override;
  Topics topics() const override { return to_self_.empty() ? 0 : kLocalTopic; }

  Loop& loop_;
  std::unordered_map<GroupId, GroupMailbox*> mailboxes_;
  bool expecting_groups_ = false;
  std::vector<QueuedMessage> early_;
  std::vector<QueuedMessage> to_self_;
};

}  // namespace plait
