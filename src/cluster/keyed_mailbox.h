#pragma once

#include <unordered_map>
#include <vector>

#include "cluster/messenger.h"

namespace plait {

// The mailbox of a reserved group id, shared by protocols that need no group, and so go on when a
// rank dies. Each message starts with a 64-bit key, which selects its subscriber. Messages that
// arrive before their subscriber are kept for it. Callers hold the event loop's lock.
class KeyedMailbox final : private GroupMailbox {
 public:
  // Borrows `messenger`, and receives the messages of `kind` to `group`.
  KeyedMailbox(Messenger& messenger, GroupId group, MessageKind kind);
  ~KeyedMailbox() override { messenger_.mailboxes().detach(group_); }

  Messenger& messenger() const { return messenger_; }

  // Borrows `subscriber`, and gives it the kept messages and then all departures so far. It reads
  // each message from after the key. A key can be used once.
  void subscribe(uint64_t key, GroupMailbox& subscriber);
  // Later messages with this key are dropped. Allocates nothing.
  void unsubscribe(uint64_t key) noexcept;

  // `head` must start with the key.
  void send(ProcessId to, Urgency urgency, Bytes head, Bytes body = {}) {
    messenger_.send(to, group_, kind_, urgency, head, body);
  }

 private:
  struct KeptMessage {
    ProcessId sender;
    std::vector<std::byte> body;
  };

  void on_message(ProcessId sender, MessageKind kind, Reader& body) override;
  void on_departures(std::span<const Rank> ranks) override;

  Messenger& messenger_;
  const GroupId group_;
  const MessageKind kind_;
  std::unordered_map<uint64_t, GroupMailbox*> subscribers_;  // Null once it has unsubscribed.
  std::unordered_map<uint64_t, std::vector<KeptMessage>> kept_;
};

}  // namespace plait
