// Hands each message to the mailbox (the receiving object) of its group, now or from a queue, and
// tells all mailboxes of departures: ranks that have exited, died or become unreachable. Callers
// hold the event loop's lock. A mailbox's handler may call attach() or detach(), so no iterator
// into `mailboxes_` is kept across a call to one.

#include "cluster/mailboxes.h"

#include <array>
#include <utility>

#include "transport/transport.h"

namespace plait {

GroupMailbox* Mailboxes::find(GroupId group) const {
  const auto found = mailboxes_.find(group);
  return found == mailboxes_.end() ? nullptr : found->second;
}

std::vector<GroupId> Mailboxes::groups() const {
  std::vector<GroupId> groups;
  groups.reserve(mailboxes_.size());
  for (const auto& [group, unused] : mailboxes_) groups.push_back(group);
  return groups;
}

void Mailboxes::deliver(ProcessId sender, const Envelope& envelope, Bytes body) {
  if (GroupMailbox* const mailbox = find(envelope.group)) {
    Reader reader(body);
    mailbox->on_message(sender, envelope.kind, reader);
  } else if (expecting_groups_) {
    early_.push_back({sender, envelope, {body.begin(), body.end()}});
  }
}

void Mailboxes::deliver_departures(std::span<const Rank> ranks) const {
  for (const GroupId group : groups()) {
    if (GroupMailbox* const mailbox = find(group)) mailbox->on_departures(ranks);
  }
}

// `head` and `body` are two parts of the payload. The envelope only names the group and the kind.
void Mailboxes::send_to_self(ProcessId self, const Envelope& envelope, Bytes head, Bytes body) {
  to_self_.push_back({self, envelope, concatenate(std::array{head, body})});
  loop_.activate(*this);  // The loop's next turn calls poll().
}

// GroupResolver passes true while this rank waits for any group to form. Once it waits for none, no
// mailbox will come for the messages in `early_`.
void Mailboxes::expect_groups(bool expect) {
  expecting_groups_ = expect;
  if (!expect) early_.clear();
}

// Replays the messages that arrived before `group` had a mailbox.
void Mailboxes::deliver_early(GroupId group) {
  for (QueuedMessage& message : std::exchange(early_, {})) {
    if (message.envelope.group == group) {
      deliver(message.sender, message.envelope, message.body);
    } else {
      early_.push_back(std::move(message));
    }
  }
}

// Delivers this rank's messages to itself. Returns whether there were any.
bool Mailboxes::poll() {
  const std::vector<QueuedMessage> messages = std::exchange(to_self_, {});
  for (const auto& [sender, envelope, body] : messages) deliver(sender, envelope, body);
  return !messages.empty();
}

}  // namespace plait
