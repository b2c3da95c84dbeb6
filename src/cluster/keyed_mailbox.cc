// Routes the messages of one reserved group id by their key. Callers hold the event loop's lock.

#include "cluster/keyed_mailbox.h"

namespace plait {

KeyedMailbox::KeyedMailbox(Messenger& messenger, GroupId group, MessageKind kind)
    : messenger_(messenger), group_(group), kind_(kind) {
  messenger_.mailboxes().attach(group_, *this);
}

void KeyedMailbox::subscribe(uint64_t key, GroupMailbox& subscriber) {
  Reader::require(subscribers_.emplace(key, &subscriber).second);
  if (const auto kept = kept_.extract(key)) {
    for (const KeptMessage& message : kept.mapped()) {
      Reader body(message.body);
      subscriber.on_message(message.sender, kind_, body);
    }
  }
  std::vector<Rank> departed = messenger_.roster().ranks();
  std::erase_if(departed, [&](ProcessId rank) { return !messenger_.roster().has_departed(rank); });
  subscriber.on_departures(departed);
}

void KeyedMailbox::unsubscribe(uint64_t key) noexcept {
  if (const auto found = subscribers_.find(key); found != subscribers_.end()) {
    found->second = nullptr;
  }
}

void KeyedMailbox::on_message(ProcessId sender, MessageKind kind, Reader& body) {
  Reader::require(kind == kind_);
  const auto key = body.get<uint64_t>();
  if (const auto found = subscribers_.find(key); found == subscribers_.end()) {
    kept_[key].push_back({sender, {body.rest().begin(), body.rest().end()}});
  } else if (found->second != nullptr) {
    found->second->on_message(sender, kind, body);
  }
}

void KeyedMailbox::on_departures(std::span<const Rank> ranks) {
  for (const auto& [key, subscriber] : subscribers_) {
    if (subscriber != nullptr) subscriber->on_departures(ranks);
  }
}

}  // namespace plait
