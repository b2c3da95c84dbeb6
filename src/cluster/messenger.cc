#include "cluster/messenger.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "base/text.h"

namespace plait {

Messenger::Messenger(Loop& loop, Transport& transport, Rank rank)
    : loop_(loop), transport_(transport), rank_(rank) {
  transport_.set_receiver(*this);
}

Messenger::~Messenger() { loop_.remove(*this); }

void Messenger::set_roster(std::vector<Process> roster) {
  std::vector<PeerId> peers;  // First, since an address may be malformed.
  peers.reserve(roster.size());
  for (const Process& process : roster) {
    peers.push_back(transport_.peer(process.address_for(roster[rank_])));
  }
  peers_ = std::move(peers);
  roster_ = std::move(roster);
  sites_ = Sites(roster_);
  said_goodbye_.resize(roster_.size());
  for (const Process& process : roster_) {
    const auto index = static_cast<size_t>(peers_[process.rank]);
    if (index >= ranks_.size()) ranks_.resize(index + 1, -1);
    ranks_[index] = process.rank;
  }
  std::erase_if(departures_, [&](const auto& gone) { return !rank_of(gone.first); });
  if (sites_.count() == 1) return;
  for (const Process& process : roster_) {
    if (is_on_fabric(process.rank)) ranks_beside_fabric_[tcp_peer(process.rank)] = process.rank;
  }
  outpost_.emplace(*this);
  for (const auto& [peer, message] : std::exchange(before_roster_, {})) on_message(peer, message);
  for (const auto& [peer, departure] : std::exchange(departures_, {})) {
    const bool unreachable = departure.kind == Departure::Kind::unreachable;
    on_lost(peer, unreachable ? Loss::unreachable : Loss::ended, departure.detail);
  }
}

void Messenger::on_world_formed() {
  if (outpost_) outpost_->on_world_formed();
}

bool Messenger::is_on_fabric(Rank rank) const {
  const Process& process = roster_[rank];
  return &process.address_for(roster_[rank_]) == &process.fabric_address;
}

std::optional<Rank> Messenger::rank_of(PeerId peer) const {
  const auto index = static_cast<size_t>(peer);
  if (index >= ranks_.size() || ranks_[index] < 0) return std::nullopt;
  return ranks_[index];
}

void Messenger::require_ranks(const std::vector<Rank>& ranks) const {
  Reader::require(std::ranges::all_of(
      ranks, [&](Rank rank) { return rank >= 0 && std::cmp_less(rank, roster_.size()); }));
}

const Departure* Messenger::departure(Rank rank) const {
  if (departures_.empty()) return nullptr;
  const auto found = departures_.find(peers_[rank]);
  return found == departures_.end() ? nullptr : &found->second;
}

bool Messenger::is_lost(Rank rank) const {
  const Departure* const gone = departure(rank);
  return gone != nullptr && !gone->intended();
}

bool Messenger::is_unreachable(Rank rank) const {
  const Departure* const gone = departure(rank);
  return gone != nullptr && gone->kind == Departure::Kind::unreachable;
}

std::string Messenger::describe(Rank rank, const Departure& departure) const {
  constexpr std::array kVerbs = {" died", " left the job", " left the group", " is unreachable"};
  return concat(roster_[rank].describe(), kVerbs[static_cast<size_t>(departure.kind)],
                departure.detail.empty() ? "" : concat(" (", departure.detail, ")"));
}

std::string Messenger::describe(std::span<const Rank> ranks) const {
  constexpr size_t kInFull = 8;
  std::string text;
  for (const Rank rank : ranks.first(std::min(ranks.size(), kInFull))) {
    text += (text.empty() ? "" : ", ") + roster_[rank].describe();
  }
  if (ranks.size() > kInFull) text += " and " + describe_ranks(ranks.subspan(kInFull));
  return text;
}

void Messenger::send(Rank to, GroupId group, MessageKind kind, Urgency urgency, Bytes head,
                     Bytes body) {
  const Envelope envelope{group, kind};
  if (to != rank_) {
    const std::array message{bytes_of(envelope), head, body};
    if (outpost_ && !outpost_->reach(to)) return outpost_->hold(to, message);
    return transport_.send(peers_[to], message, urgency);
  }
  Letter& letter = to_self_.emplace_back(Letter{rank_, envelope, {head.begin(), head.end()}});
  letter.body.insert(letter.body.end(), body.begin(), body.end());
  loop_.activate(*this);
}

void Messenger::send_to_peer(PeerId to, MessageKind kind, Bytes body) {
  const Envelope envelope{kNoGroup, kind};
  transport_.send(to, std::array{bytes_of(envelope), body}, Urgency::urgent);
}

bool Messenger::has_room(Rank to, size_t body_bytes) {
  if (to == rank_) return to_self_.empty();
  if (outpost_ && !outpost_->reach(to)) return false;
  return transport_.has_room(peers_[to], sizeof(Envelope) + body_bytes);
}

void Messenger::tell(std::span<const Rank> ranks, GroupId group, MessageKind kind, Bytes body) {
  const Urgency urgency = kind == MessageKind::goodbye ? Urgency::lazy : Urgency::urgent;
  if (outpost_) return outpost_->tell(ranks, {group, kind}, urgency, body);
  for (const Rank rank : ranks) {
    if (rank != rank_) send(rank, group, kind, urgency, body);
  }
}

void Messenger::say_goodbye() {
  std::vector<Rank> all(roster_.size());
  std::iota(all.begin(), all.end(), 0);
  tell(all, kNoGroup, MessageKind::goodbye);
}

bool Messenger::has_losses() const {
  return std::ranges::any_of(departures_, [](const auto& gone) { return !gone.second.intended(); });
}

Messenger::Mailbox* Messenger::mailbox(GroupId group) const {
  const auto found = mailboxes_.find(group);
  return found == mailboxes_.end() ? nullptr : found->second;
}

std::vector<GroupId> Messenger::groups() const {
  std::vector<GroupId> groups;
  groups.reserve(mailboxes_.size());
  for (const auto& [group, unused] : mailboxes_) groups.push_back(group);
  return groups;
}

void Messenger::expect_groups(bool expect) {
  expecting_groups_ = expect;
  if (!expect) early_.clear();
}

void Messenger::deliver_early(GroupId group) {
  for (Letter& letter : std::exchange(early_, {})) {
    if (letter.envelope.group == group) {
      deliver(letter.sender, letter.envelope, letter.body);
    } else {
      early_.push_back(std::move(letter));
    }
  }
}

void Messenger::deliver(Rank sender, const Envelope& envelope, Bytes body) {
  Reader reader(body);
  if (envelope.kind == MessageKind::report) {
    failures_.on_report(sender, reader);
  } else if (Mailbox* const to = mailbox(envelope.group)) {
    to->on_message(sender, envelope.kind, reader);
  } else if (expecting_groups_) {
    early_.push_back({sender, envelope, {body.begin(), body.end()}});
  }
}

void Messenger::on_message(PeerId peer, Bytes message) {
  loop_.assert_held();
  ++received_;
  Reader reader(message);
  const auto envelope = reader.get<Envelope>();
  if (envelope.kind < MessageKind::goodbye) {
    if (doorman_ != nullptr) doorman_->on_admission_message(peer, envelope.kind, reader);
  } else if (roster_.empty() && envelope.kind != MessageKind::goodbye) {
    // A neighbour that applied to the leader itself may have the roster first.
    before_roster_.emplace_back(peer, std::vector(message.begin(), message.end()));
  } else if (const std::optional<Rank> sender = rank_of(peer)) {
    const bool welcome = !outpost_ || outpost_->hear(*sender);
    if (envelope.kind > MessageKind::heard) {
      if (welcome) deliver(*sender, envelope, reader.rest());
    } else if (envelope.kind == MessageKind::goodbye) {
      said_goodbye_[*sender] = true;
    } else {
      Reader::require(outpost_ && envelope.kind != MessageKind::lost);
      outpost_->on_message(*sender, envelope.kind, reader);
    }
  }
}

void Messenger::on_lost(PeerId peer, Loss loss, const std::string& detail) {
  const std::optional<Rank> rank = rank_of(peer);
  if (rank && outpost_) return outpost_->on_lost(*rank, loss, detail);
  if (loss == Loss::ended && outpost_ && ranks_beside_fabric_.contains(peer)) {
    outpost_->on_process_ended(ranks_beside_fabric_.at(peer));
  }
  Departure::Kind kind = Departure::Kind::died;
  if (loss == Loss::unreachable || loss == Loss::reset) kind = Departure::Kind::unreachable;
  if (rank) {
    if (said_goodbye_[*rank]) kind = Departure::Kind::left_job;
    return record_departures({&*rank, 1}, {kind, detail});
  }
  if (roster_.empty() && loss != Loss::never_connected) {
    departures_.try_emplace(peer, Departure{kind, detail});
  }
  if (doorman_ != nullptr) doorman_->on_applicant_lost(peer, loss, detail);
}

void Messenger::record_departures(std::span<const Rank> ranks, const Departure& departure) {
  for (const Rank rank : ranks) departures_.try_emplace(peers_[rank], departure);
  for (const GroupId group : groups()) {
    if (Mailbox* const to = mailbox(group)) to->on_departures(ranks);
  }
}

bool Messenger::poll() {
  if (to_self_.empty()) return false;
  for (const Letter& letter : std::exchange(to_self_, {})) {
    deliver(letter.sender, letter.envelope, letter.body);
  }
  return true;
}

}  // namespace plait
