// The path of every message between the transport and a rank's protocols. Outgoing messages get an
// Envelope (their group and kind), and incoming ones go to the handler of their kind. Callers hold
// the event loop's lock.

#include "cluster/messenger.h"

#include <array>

namespace plait {

Messenger::Messenger(Loop& loop, Transport& transport, ProcessId rank)
    : loop_(loop), transport_(transport), rank_(rank) {
  transport_.set_receiver(*this);
}

void Messenger::set_roster(std::vector<Process> processes) {
  roster_.set(std::move(processes), transport_);
  if (roster_.topology().host_count() == 1) return;
  failure_detector_.start_between_hosts();
  for (const auto& [peer, message] : std::exchange(before_roster_, {})) on_message(peer, message);
  // The failure detector judged the connections that ended before now as if the job had one host.
  // Have it judge them again.
  for (const auto& [peer, departure] : roster_.take_departures()) {
    const bool unreachable = departure.kind == Departure::Kind::unreachable;
    on_lost(peer, unreachable ? DisconnectCause::unreachable : DisconnectCause::ended,
            departure.detail);
  }
}

void Messenger::send(ProcessId to, GroupId group, MessageKind kind, Urgency urgency, Bytes head,
                     Bytes body) {
  const Envelope envelope{group, kind};
  if (to == rank_) return mailboxes_.send_to_self(rank_, envelope, head, body);
  const std::array message{bytes_of(envelope), head, body};
  if (!failure_detector_.prepare_send(to)) return failure_detector_.hold(to, message);
  transport_.send(roster_.peer(to), message, urgency);
}

bool Messenger::has_room(ProcessId to, size_t body_bytes) {
  if (to == rank_) return !mailboxes_.has_messages_to_self();
  return failure_detector_.prepare_send(to) &&
         transport_.has_room(roster_.peer(to), sizeof(Envelope) + body_bytes);
}

Duration Messenger::round_trip(ProcessId to) const {
  if (to == rank_ || !failure_detector_.is_in_contact(to)) return {};
  return transport_.round_trip(roster_.peer(to));
}

void Messenger::send_to_peer(PeerId to, MessageKind kind, Bytes body) {
  const Envelope envelope{kNoGroup, kind};
  transport_.send(to, std::array{bytes_of(envelope), body}, Urgency::urgent);
}

void Messenger::multicast(std::span<const Rank> ranks, GroupId group, MessageKind kind,
                          Bytes body) {
  // Gossip floods a message to all ranks. A goodbye (this rank will exit) is always gossiped, since
  // it also tells the others to route gossip around this rank.
  const bool goodbye = kind == MessageKind::goodbye;
  bool needs_gossip = goodbye;
  std::vector<uint8_t> sent_directly((roster_.size() + 7) / 8);  // One bit for each rank.
  for (const ProcessId rank : ranks) {
    if (rank == rank_) continue;
    if (failure_detector_.is_in_contact(rank)) {
      send(rank, group, kind, goodbye ? Urgency::lazy : Urgency::urgent, body);
      sent_directly[rank / 8] |= 1 << (rank % 8);
    } else if (!roster_.has_departed(rank)) {
      needs_gossip = true;
    }
  }
  if (needs_gossip) failure_detector_.publish({group, kind}, body, sent_directly);
}

void Messenger::deliver(ProcessId sender, const Envelope& envelope, Bytes body) {
  if (handler_of(envelope.kind) != MessageHandler::failure_log) {
    return mailboxes_.deliver(sender, envelope, body);
  }
  Reader reader(body);
  failure_log_.on_report(sender, reader);
}

void Messenger::on_message(PeerId peer, Bytes message) {
  loop_.assert_held();
  ++received_;
  Reader body(message);
  const auto envelope = body.get<Envelope>();
  const MessageHandler handler = handler_of(envelope.kind);
  if (handler == MessageHandler::admission) {
    if (admission_handler_) admission_handler_->on_admission_message(peer, envelope.kind, body);
  } else if (roster_.empty() && envelope.kind != MessageKind::goodbye) {
    // The sender got the roster (the list of all ranks) before this rank. That can happen to a rank
    // of this host that applied directly to rank 0.
    before_roster_.emplace_back(peer, std::vector(message.begin(), message.end()));
  } else if (const std::optional<ProcessId> sender = roster_.rank_of(peer)) {
    // A fenced rank has been declared unreachable. Only the failure detector still listens to it.
    const bool fenced = !failure_detector_.accept_from(*sender);
    if (handler == MessageHandler::failure_detector) {
      failure_detector_.on_message(*sender, envelope.kind, body);
    } else if (!fenced) {
      deliver(*sender, envelope, body.rest());
    }
  }
}

void Messenger::on_lost(PeerId peer, DisconnectCause cause, const std::string& detail) {
  failure_detector_.on_disconnect(peer, cause, detail);
  if (admission_handler_ && !roster_.rank_of(peer)) {
    admission_handler_->on_applicant_lost(peer, cause, detail);
  }
}

}  // namespace plait
