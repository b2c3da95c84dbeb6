// Turns ended connections and other ranks' gossip into departures: the roster's records that a rank
// has left, has died or is unreachable. Callers hold the event loop's lock; `holding_` is atomic
// since may_exit() reads it without that lock.
//
// Terms: a notice is a message that gossip brings to every rank. A goodbye says that its sender
// exits on purpose. A fenced rank counts as unreachable, and its messages are dropped. A witness is
// a rank of another host that sees this rank's death over TCP. An epoch starts whenever this host
// loses contact with another; messages to a remote rank are then held until that rank has answered
// a ping. A fabric is a network that UCX drives.

#include "cluster/liveness/failure_detector.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/text.h"
#include "cluster/messenger.h"

namespace plait {
namespace {

using Kind = Departure::Kind;

// How long a goodbye notice may take to explain an ended process before the process counts as dead.
constexpr Duration kGoodbyeGrace = std::chrono::milliseconds(750);
// How long a notice may take to explain a reset or a refusal before the rank counts as unreachable.
// It is the longer grace, since the author of a notice of death may have waited kGoodbyeGrace
// first.
constexpr Duration kProofGrace = 2 * kGoodbyeGrace;
constexpr size_t kMaxDetailBytes = 1024;

}  // namespace

FailureDetector::~FailureDetector() { messenger_.loop().remove(*this); }

void FailureDetector::start_between_hosts() {
  for (ProcessId rank = 0; rank < roster_.size(); ++rank) {
    if (is_on_fabric(rank)) fabric_ranks_[tcp_peer(rank)] = rank;
  }
  contacts_.resize(roster_.size());
  gossip_.emplace(messenger_.loop(), roster_.topology(), messenger_.rank(), roster_.size(),
                  static_cast<Gossip::Delegate&>(*this));
}

void FailureDetector::on_world_formed() {
  if (!gossip_) return;
  gossip_->on_world_formed();
  choose_witness();
}

void FailureDetector::say_goodbye() {
  messenger_.multicast(roster_.ranks(), kNoGroup, MessageKind::goodbye);
}

bool FailureDetector::is_on_fabric(ProcessId rank) const {
  return &roster_[rank].address_for(roster_.self()) == &roster_[rank].fabric_address;
}

PeerId FailureDetector::tcp_peer(ProcessId rank) const {
  return messenger_.transport().peer(roster_[rank].network_address);
}

void FailureDetector::connect(ProcessId rank) {
  Contact& contact = contacts_[rank];
  contact.dialled = true;
  // Admission has connected the ranks of one host already.
  if (roster_.is_local(rank) || contact.disconnected) return;
  contact.muted = roster_.has_departed(rank) && !contact.heard;
  if (!contact.muted) messenger_.transport().connect(roster_.peer(rank));
}

// The witness is on the next host that has ranks left, at the same position as this rank, counted
// from each host's last rank and wrapping around. A host's first rank has the most connections
// already, so it is chosen only if no other is left.
void FailureDetector::choose_witness() {
  const Topology& topology = roster_.topology();
  const ProcessId self = messenger_.rank();
  const std::vector<Rank>& local = topology.local_members();
  const auto place = static_cast<size_t>(local.end() - std::ranges::find(local, self) - 1);
  for (int step = 1; step < topology.host_count(); ++step) {
    std::vector<Rank> ranks =
        topology.members((topology.own_host() + step) % topology.host_count());
    std::erase_if(ranks, [&](ProcessId rank) { return roster_.is_leaving_or_gone(rank); });
    if (ranks.empty()) continue;
    const Rank witness = ranks[ranks.size() - 1 - place % std::max<size_t>(ranks.size() - 1, 1)];
    if (is_on_fabric(witness)) {
      messenger_.transport().connect(tcp_peer(witness));
    } else if (self == local.front() || self == local.back()) {
      return;  // Gossip connects these two to other hosts anyway.
    } else {
      prepare_send(witness);
    }
    witness_ = witness;
    return;
  }
}

void FailureDetector::end_with_reset(ProcessId rank, bool on) {
  uint32_t& count = contacts_[rank].resets;
  Reader::require(on || count > 0);
  count = on ? count + 1 : count - 1;
  messenger_.transport().end_with_reset(roster_.peer(rank), count > 0);
  if (is_on_fabric(rank)) messenger_.transport().end_with_reset(tcp_peer(rank), count > 0);
}

// Pings all contacts now, not with the next message to each. So few messages have to wait, and a
// host that can no longer receive finds that out.
void FailureDetector::start_epoch() {
  ++epoch_;
  for (ProcessId rank = 0; rank < roster_.size(); ++rank) {
    if (contacts_[rank].dialled || contacts_[rank].heard) prepare_send(rank);
  }
}

bool FailureDetector::ping(ProcessId rank) {
  Contact& contact = contacts_[rank];
  if (roster_.is_local(rank) || contact.disconnected) return true;
  if (std::exchange(contact.pinged_epoch, epoch_) != epoch_) {
    messenger_.send_to_peer(roster_.peer(rank), MessageKind::ping,
                            Writer().put(epoch_).put_list(accusers_).bytes());
  }
  return false;
}

void FailureDetector::hold(ProcessId rank, ByteSpans message) {
  if (contacts_[rank].muted) return;
  held_[rank].push_back(concatenate(message));
  if (!roster_.has_departed(rank)) holding_ = true;
}

void FailureDetector::update_holding() {
  holding_ = std::ranges::any_of(held_, [&](auto& to) { return !roster_.has_departed(to.first); });
}

void FailureDetector::on_ping(ProcessId sender, Reader& body) {
  const auto epoch = body.get<uint32_t>();
  const auto accusers = body.get_list<Rank>();
  roster_.require_ranks(accusers);
  for (const ProcessId accuser : accusers) {
    if (roster_.is_local(sender) || contacts_[sender].fenced) break;
    on_reported_loss(accuser, sender, LossKind::host_unreachable,
                     str_format("rank {} cannot reach it", accuser));
  }
  messenger_.send_to_peer(roster_.peer(sender), MessageKind::pong, bytes_of(epoch));
}

void FailureDetector::on_pong(ProcessId sender, uint32_t epoch) {
  if (epoch != epoch_) return;
  contacts_[sender].answered_epoch = epoch;
  const auto held = held_.extract(sender);
  if (!held) return;
  for (const std::vector<std::byte>& message : held.mapped()) {
    messenger_.transport().send(roster_.peer(sender), std::array{Bytes(message)}, Urgency::urgent);
  }
  update_holding();
}

void FailureDetector::on_message(ProcessId sender, MessageKind kind, Reader& body) {
  if (kind == MessageKind::goodbye) return roster_.record_goodbye(sender);
  Reader::require(gossip_ && kind != MessageKind::lost);  // `lost` comes only inside a notice.
  if (kind == MessageKind::ping) return on_ping(sender, body);
  if (kind == MessageKind::pong) return on_pong(sender, body.get<uint32_t>());
  gossip_->on_message(sender, kind, body);
}

void FailureDetector::send_gossip(ProcessId to, MessageKind kind, Bytes body) {
  messenger_.send(to, kNoGroup, kind, Urgency::urgent, body);
}

void FailureDetector::on_notice(const Notice& notice) {
  if (notice.envelope.kind == MessageKind::goodbye) return on_goodbye_notice(notice);
  Reader body(notice.body);
  if (notice.envelope.kind == MessageKind::lost) return on_lost_notice(notice.author, body);
  if (!notice.was_sent_to(messenger_.rank()) && !contacts_[notice.author].fenced) {
    messenger_.deliver(notice.author, notice.envelope, notice.body);
  }
}

void FailureDetector::on_goodbye_notice(const Notice& notice) {
  const ProcessId rank = notice.author;
  roster_.record_goodbye(rank);
  gossip_->exclude(rank);
  if (contacts_[rank].disconnected || !notice.was_sent_to(messenger_.rank())) {
    return depart(rank, {Kind::left_job});
  }
  // The author's direct messages must arrive first, so wait for the connection's end. Dial the
  // author from here too, since the connection that it has asked for may never be established.
  prepare_send(rank);
}

void FailureDetector::on_lost_notice(ProcessId author, Reader& body) {
  const auto rank = body.get<ProcessId>();
  const auto loss = body.get<LossKind>();
  const std::string detail = body.get_text();
  roster_.require_ranks({rank});
  Reader::require(loss <= LossKind::host_unreachable);
  Contact& contact = contacts_[rank];
  if (roster_.is_local(rank)) {
    // This rank sees for itself what happens on its host. But if the author has fenced this host or
    // this rank, the author is unreachable from here too.
    if (roster_.is_local(author)) return;
    if (loss == LossKind::host_unreachable) {
      if (!contacts_[author].fenced) {
        accusers_.push_back(author);
        start_epoch();
      }
      fence_host_of(author, "it cannot reach this host");
    } else if (loss == LossKind::unreachable && rank == messenger_.rank()) {
      depart(author, {Kind::unreachable, "it cannot reach this rank"});
    }
  } else if (loss == LossKind::died) {
    contact.reported_dead = true;
    gossip_->exclude(rank);
    // A connection may still hold the dead rank's last messages. Then the rank departs when that
    // connection ends.
    const bool connected = contact.dialled || messenger_.transport().connected(roster_.peer(rank));
    if (contact.disconnected || !connected) depart(rank, {Kind::died, detail});
  } else {
    on_reported_loss(author, rank, loss, detail);
  }
}

// When a link is cut, each end reports the other as unreachable. The report that arrives first
// wins: it fences the other end, whose own report is then ignored.
void FailureDetector::on_reported_loss(ProcessId author, ProcessId rank, LossKind loss,
                                       const std::string& detail) {
  if (contacts_[author].fenced) return;
  if (roster_.is_local(author)) start_epoch();
  apply(rank, loss, detail);
}

void FailureDetector::on_disconnect(PeerId peer, DisconnectCause cause, const std::string& detail) {
  const std::optional<ProcessId> rank = roster_.rank_of(peer);
  if (rank && gossip_) return classify_disconnect(*rank, cause, detail);
  if (cause == DisconnectCause::ended && fabric_ranks_.contains(peer)) {
    return on_fabric_process_ended(fabric_ranks_.at(peer));
  }
  // The rules for one host: the connection's end decides at once, and nobody else is told.
  const bool may_live = cause == DisconnectCause::unreachable || cause == DisconnectCause::reset;
  const Kind kind = may_live ? Kind::unreachable : Kind::died;
  if (rank) {
    roster_.record_departure(peer, {roster_.said_goodbye(*rank) ? Kind::left_job : kind, detail});
    messenger_.mailboxes().deliver_departures(std::array<Rank, 1>{*rank});
  } else if (roster_.empty() && cause != DisconnectCause::never_connected) {
    roster_.record_departure(peer, {kind, detail});
  }
}

void FailureDetector::classify_disconnect(ProcessId rank, DisconnectCause cause,
                                          const std::string& detail) {
  using enum DisconnectCause;
  Contact& contact = contacts_[rank];
  contact.disconnected = true;
  held_.erase(rank);
  update_holding();
  gossip_->exclude(rank);
  if (roster_.has_departed(rank)) return;
  if (roster_.said_goodbye(rank)) return depart(rank, {Kind::left_job});
  if (contact.reported_dead) return depart(rank, {Kind::died});
  // UCX reports some deaths as timeouts, so on a fabric a timeout waits for proof, as a reset does.
  if (cause == unreachable && is_on_fabric(rank)) cause = reset;
  if (contact.proven_dead) cause = ended;
  const bool local = roster_.is_local(rank);
  if (cause == unreachable) {
    return report(rank, local ? LossKind::unreachable : LossKind::host_unreachable, detail);
  }
  // Had it left on purpose, a local rank or one that has written to this rank would have said
  // goodbye on this connection.
  if (local || (cause == ended && contact.heard)) return report(rank, LossKind::died);
  if (cause == ended) return suspect(rank, kGoodbyeGrace, LossKind::died, detail);
  // A refusal does not show that the host is lost: a healthy host refuses for an ended process too.
  suspect(rank, kProofGrace, cause == reset ? LossKind::host_unreachable : LossKind::unreachable,
          detail);
}

// TCP has proven the end of a rank whose last messages may still be on their way over the fabric.
void FailureDetector::on_fabric_process_ended(ProcessId rank) {
  if (roster_.has_departed(rank)) return;
  contacts_[rank].proven_dead = true;
  suspects_.erase(rank);
  if (contacts_[rank].disconnected) return classify_disconnect(rank, DisconnectCause::ended, {});
  suspect(rank, kGoodbyeGrace, LossKind::died, {});
}

void FailureDetector::suspect(ProcessId rank, Duration grace, LossKind loss,
                              const std::string& detail) {
  suspects_.try_emplace(rank, Suspect{messenger_.loop().now() + grace, loss, detail});
  messenger_.loop().activate(*this);
}

void FailureDetector::tick(Time now) {
  if (std::exchange(witness_gone_, false) && !gossip_->leaving()) choose_witness();
  const auto died = [&](Rank r) { return roster_.is_lost(r) && !roster_.is_unreachable(r); };
  const Topology& topology = roster_.topology();
  for (auto [rank, entry] : std::map(suspects_)) {  // A copy, since each departure erases some.
    if (now < entry.deadline || !suspects_.contains(rank)) continue;
    if (roster_.said_goodbye(rank)) {
      depart(rank, {Kind::left_job});
      continue;
    }
    if (entry.loss != LossKind::died &&
        std::ranges::any_of(topology.members(topology.host_of(rank)), died)) {
      entry.detail.insert(0, "it has probably died, as another rank of its host has; ");
    }
    report(rank, entry.loss, entry.detail);
  }
}

// Publishes this rank's own finding, and applies it.
void FailureDetector::report(ProcessId rank, LossKind loss, const std::string& detail) {
  if (loss != LossKind::died && !roster_.is_local(rank)) start_epoch();
  publish({kNoGroup, MessageKind::lost},
          Writer().put(rank).put(loss).put_text(shorten(detail, kMaxDetailBytes)).bytes());
  apply(rank, loss, detail);
}

void FailureDetector::apply(ProcessId rank, LossKind loss, const std::string& detail) {
  if (loss == LossKind::host_unreachable) return fence_host_of(rank, detail);
  depart(rank, {loss == LossKind::died ? Kind::died : Kind::unreachable, detail});
}

void FailureDetector::depart(ProcessId rank, const Departure& departure) {
  suspects_.erase(rank);
  gossip_->exclude(rank);
  if (!roster_.has_departed(rank)) record(std::array<Rank, 1>{rank}, departure);
}

// A timeout or a reset means that the whole host is unreachable. Its ranks depart together, so that
// one error names them all.
void FailureDetector::fence_host_of(ProcessId rank, const std::string& detail) {
  std::vector<Rank> unreachable;
  for (const ProcessId each : roster_.topology().members(roster_.topology().host_of(rank))) {
    if (roster_.said_goodbye(each)) depart(each, {Kind::left_job});
    if (roster_.has_departed(each)) continue;
    suspects_.erase(each);
    gossip_->exclude(each);
    unreachable.push_back(each);
  }
  record(unreachable, {Kind::unreachable, detail});
}

void FailureDetector::record(std::span<const Rank> ranks, const Departure& departure) {
  for (const ProcessId rank : ranks) {
    contacts_[rank].fenced = departure.kind == Kind::unreachable;
    roster_.record_departure(roster_.peer(rank), departure);
  }
  messenger_.mailboxes().deliver_departures(ranks);
  update_holding();
  if (!witness_ || !roster_.has_departed(*witness_)) return;
  // The next tick chooses a new witness. Not now, since at the end of a job all leave together.
  witness_.reset();
  witness_gone_ = true;
  messenger_.loop().activate(*this);
}

}  // namespace plait
