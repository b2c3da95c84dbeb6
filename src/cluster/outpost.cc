#include "cluster/outpost.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/text.h"
#include "cluster/messenger.h"

namespace plait {
namespace {

using Kind = Departure::Kind;

// How long a process that is gone has to be explained by a notice before it counts as dead.
constexpr Duration kBenefitOfDoubt = std::chrono::milliseconds(750);
// The same after a reset or a refusal. Longer, since the proof of death may be such a notice.
constexpr Duration kWaitForProof = 2 * kBenefitOfDoubt;
constexpr size_t kMaxDetailBytes = 1024;

}  // namespace

Outpost::Outpost(Messenger& messenger)
    : messenger_(messenger),
      grapevine_(messenger.loop(), messenger.sites(), messenger.rank(),
                 static_cast<int>(messenger.roster().size()), *this),
      contacts_(messenger.roster().size()) {}

Outpost::~Outpost() { messenger_.loop().remove(*this); }

bool Outpost::is_near(Rank rank) const {
  return messenger_.sites().of(rank) == messenger_.sites().of(messenger_.rank());
}

// Admission connects the ranks of a site.
void Outpost::connect(Rank rank) {
  Contact& contact = contacts_[rank];
  contact.reached = true;
  if (is_near(rank) || contact.lost) return;
  const PeerId peer = messenger_.peer(rank);
  contact.muted = messenger_.departure(rank) != nullptr && !contact.heard;
  if (!contact.muted) messenger_.transport().connect(peer);
}

void Outpost::on_world_formed() {
  grapevine_.on_world_formed();
  choose_witness();
}

// The rank at the same place from the end of the next site, but for that site's first, which has
// connections enough.
void Outpost::choose_witness() {
  const Sites& sites = messenger_.sites();
  const Rank self = messenger_.rank();
  const std::vector<Rank>& own = sites.ranks(sites.of(self));
  const auto place = static_cast<size_t>(own.end() - std::ranges::find(own, self) - 1);
  for (int step = 1; step < sites.count(); ++step) {
    std::vector<Rank> ranks = sites.ranks((sites.of(self) + step) % sites.count());
    std::erase_if(ranks, [&](Rank rank) { return messenger_.is_out(rank); });
    if (ranks.empty()) continue;
    const Rank witness = ranks[ranks.size() - 1 - place % std::max<size_t>(ranks.size() - 1, 1)];
    if (messenger_.is_on_fabric(witness)) {
      messenger_.transport().connect(messenger_.tcp_peer(witness));
    } else if (self != own.front() && self != own.back()) {  // The grapevine connects those two.
      reach(witness);
    } else {
      return;
    }
    witness_ = witness;
    return;
  }
}

// The next is chosen at a tick, since at the end of a job all leave together.
void Outpost::check_witness() {
  if (!witness_ || messenger_.departure(*witness_) == nullptr) return;
  witness_.reset();
  needs_witness_ = true;
  messenger_.loop().activate(*this);
}

void Outpost::end_with_reset(Rank rank, bool on) {
  uint32_t& count = contacts_[rank].resets;
  Reader::require(on || count > 0);
  count = on ? count + 1 : count - 1;
  Transport& transport = messenger_.transport();
  transport.end_with_reset(messenger_.peer(rank), count > 0);
  if (messenger_.is_on_fabric(rank)) transport.end_with_reset(messenger_.tcp_peer(rank), count > 0);
}

bool Outpost::ping(Rank rank) {
  Contact& contact = contacts_[rank];
  if (is_near(rank) || contact.lost) return true;
  if (std::exchange(contact.pinged, verdicts_) != verdicts_) {
    messenger_.send_to_peer(messenger_.peer(rank), MessageKind::ping,
                            Writer().put(verdicts_).put_list(accusers_).bytes());
  }
  return false;
}

// At once, so that few messages have to wait and a site that hears nothing finds that out.
void Outpost::ping_contacts() {
  ++verdicts_;
  for (Rank rank = 0; rank < std::ssize(contacts_); ++rank) {
    if (contacts_[rank].reached || contacts_[rank].heard) reach(rank);
  }
}

void Outpost::hold(Rank rank, Pieces message) {
  if (contacts_[rank].muted) return;
  std::vector<std::byte>& copy = held_[rank].emplace_back();
  for (const Bytes piece : message) copy.insert(copy.end(), piece.begin(), piece.end());
  if (messenger_.departure(rank) == nullptr) holding_ = true;
}

void Outpost::note_holding() {
  holding_ = std::ranges::any_of(
      held_, [&](const auto& held) { return messenger_.departure(held.first) == nullptr; });
}

void Outpost::on_ping(Rank sender, Reader& body) {
  const auto verdicts = body.get<uint32_t>();
  const auto accusers = body.get_list<Rank>();
  messenger_.require_ranks(accusers);
  for (const Rank accuser : accusers) {
    if (is_near(sender) || contacts_[sender].shunned) break;
    on_verdict(accuser, sender, Fate::site_unreachable,
               concat("rank ", accuser, " cannot reach it"));
  }
  messenger_.send_to_peer(messenger_.peer(sender), MessageKind::pong, bytes_of(verdicts));
}

void Outpost::on_pong(Rank rank, uint32_t verdicts) {
  if (verdicts != verdicts_) return;
  contacts_[rank].answered = verdicts;
  const auto held = held_.extract(rank);
  if (!held) return;
  for (const std::vector<std::byte>& message : held.mapped()) {
    messenger_.transport().send(messenger_.peer(rank), std::array{Bytes(message)}, Urgency::urgent);
  }
  note_holding();
}

void Outpost::on_message(Rank sender, MessageKind kind, Reader& body) {
  if (kind == MessageKind::ping) {
    on_ping(sender, body);
  } else if (kind == MessageKind::pong) {
    on_pong(sender, body.get<uint32_t>());
  } else {
    grapevine_.on_message(sender, kind, body);
  }
}

void Outpost::send_news(Rank to, MessageKind kind, Bytes body) {
  messenger_.send(to, kNoGroup, kind, Urgency::urgent, body);
}

void Outpost::tell(std::span<const Rank> ranks, Envelope envelope, Urgency urgency, Bytes body) {
  const bool goodbye = envelope.kind == MessageKind::goodbye;
  std::vector<uint8_t> told((contacts_.size() + 7) / 8);
  bool all_told = true;
  for (const Rank rank : ranks) {
    if (rank == messenger_.rank()) continue;
    if (is_near(rank) || contacts_[rank].reached || contacts_[rank].heard) {
      messenger_.send(rank, envelope.group, envelope.kind, urgency, body);
      told[rank / 8] |= 1 << (rank % 8);
    } else if (messenger_.departure(rank) == nullptr) {
      all_told = false;
    }
  }
  // To the others, this rank's goodbye is the end of it.
  if (goodbye || (!all_told && !leaving_)) grapevine_.publish(envelope, told, body);
  leaving_ |= goodbye;
}

void Outpost::on_notice(const Notice& notice) {
  if (notice.envelope.kind == MessageKind::goodbye) return on_goodbye(notice);
  Reader body(notice.body);
  if (notice.envelope.kind == MessageKind::lost) return on_report(notice.author, body);
  if (!notice.has_told(messenger_.rank()) && !contacts_[notice.author].shunned) {
    messenger_.deliver(notice.author, notice.envelope, notice.body);
  }
}

void Outpost::on_goodbye(const Notice& notice) {
  const Rank rank = notice.author;
  messenger_.said_goodbye_[rank] = true;
  grapevine_.count_out(rank);
  if (contacts_[rank].lost || !notice.has_told(messenger_.rank())) {
    depart(rank, {Kind::left_job});
  } else {
    reach(rank);  // Its own connection may never come about.
  }
}

void Outpost::on_report(Rank author, Reader& body) {
  const auto rank = body.get<Rank>();
  const auto fate = body.get<Fate>();
  const std::string detail = body.get_text();
  messenger_.require_ranks({rank});
  Reader::require(fate <= Fate::site_unreachable);
  Contact& contact = contacts_[rank];
  if (is_near(rank)) {
    if (is_near(author)) return;
    if (fate == Fate::site_unreachable && !contacts_[author].shunned) {
      accusers_.push_back(author);
      ping_contacts();
    }
    if (fate == Fate::site_unreachable) shun_site(author, "it cannot reach this host");
    if (fate == Fate::unreachable && rank == messenger_.rank()) {
      depart(author, {Kind::unreachable, "it cannot reach this rank"});
    }
  } else if (fate == Fate::died) {
    contact.dead = true;
    grapevine_.count_out(rank);
    const bool linked = contact.reached || messenger_.transport().connected(messenger_.peer(rank));
    if (contact.lost || !linked) depart(rank, {Kind::died, detail});
  } else {
    on_verdict(author, rank, fate, detail);
  }
}

// Of a cut link's two ends, the first to tell stays.
void Outpost::on_verdict(Rank author, Rank rank, Fate fate, const std::string& detail) {
  if (contacts_[author].shunned) return;
  if (is_near(author)) ping_contacts();
  accept(rank, fate, detail);
}

void Outpost::on_lost(Rank rank, Loss loss, const std::string& detail) {
  Contact& contact = contacts_[rank];
  contact.lost = true;
  held_.erase(rank);
  note_holding();
  grapevine_.count_out(rank);
  if (messenger_.departure(rank) != nullptr) return;
  if (messenger_.said_goodbye_[rank]) return depart(rank, {Kind::left_job});
  if (contact.dead) return depart(rank, {Kind::died});
  // UCX reports some deaths as timeouts, so there a timeout waits for proof too.
  if (loss == Loss::unreachable && messenger_.is_on_fabric(rank)) loss = Loss::reset;
  if (contact.ended) loss = Loss::ended;
  if (loss == Loss::unreachable) {
    return report(rank, is_near(rank) ? Fate::unreachable : Fate::site_unreachable, detail);
  }
  if (is_near(rank) || (loss == Loss::ended && contact.heard)) return report(rank, Fate::died);
  Suspect suspect{messenger_.loop().now() + kBenefitOfDoubt, Fate::died, detail};
  if (loss != Loss::ended) {
    suspect.deadline = messenger_.loop().now() + kWaitForProof;
    // A host that is well refuses connections too, for a process that has ended.
    suspect.fate = loss == Loss::reset ? Fate::site_unreachable : Fate::unreachable;
  }
  suspects_.try_emplace(rank, std::move(suspect));
  messenger_.loop().activate(*this);
}

void Outpost::on_process_ended(Rank rank) {
  if (messenger_.departure(rank) != nullptr) return;
  contacts_[rank].ended = true;
  suspects_.erase(rank);
  if (contacts_[rank].lost) return on_lost(rank, Loss::ended, {});
  suspects_.try_emplace(rank, Suspect{messenger_.loop().now() + kBenefitOfDoubt, Fate::died, {}});
  messenger_.loop().activate(*this);
}

void Outpost::tick(Time now) {
  if (std::exchange(needs_witness_, false) && !leaving_) choose_witness();
  for (const auto& [rank, suspect] : std::map(suspects_)) {
    if (now < suspect.deadline || !suspects_.contains(rank)) continue;
    if (messenger_.said_goodbye_[rank]) {
      depart(rank, {Kind::left_job});
      continue;
    }
    const bool likely_dead = suspect.fate != Fate::died && has_dead_neighbour(rank);
    report(rank, suspect.fate,
           likely_dead ? "it has probably died, as another rank of its host has; " + suspect.detail
                       : suspect.detail);
  }
}

bool Outpost::has_dead_neighbour(Rank rank) const {
  const Sites& sites = messenger_.sites();
  return std::ranges::any_of(sites.ranks(sites.of(rank)), [&](Rank each) {
    return messenger_.is_lost(each) && !messenger_.is_unreachable(each);
  });
}

void Outpost::report(Rank rank, Fate fate, const std::string& detail) {
  if (fate != Fate::died && !is_near(rank)) ping_contacts();
  publish({kNoGroup, MessageKind::lost},
          Writer().put(rank).put(fate).put_text(shorten(detail, kMaxDetailBytes)).bytes());
  accept(rank, fate, detail);
}

void Outpost::accept(Rank rank, Fate fate, const std::string& detail) {
  if (fate == Fate::site_unreachable) return shun_site(rank, detail);
  depart(rank, {fate == Fate::died ? Kind::died : Kind::unreachable, detail});
}

void Outpost::depart(Rank rank, const Departure& departure) {
  suspects_.erase(rank);
  grapevine_.count_out(rank);
  if (messenger_.departure(rank) != nullptr) return;
  contacts_[rank].shunned = departure.kind == Kind::unreachable;
  messenger_.record_departures({&rank, 1}, departure);
  note_holding();
  check_witness();
}

// Hosts are what falls silent. Its ranks go at once, so that one error names them all.
void Outpost::shun_site(Rank rank, const std::string& detail) {
  std::vector<Rank> gone;
  for (const Rank each : messenger_.sites().ranks(messenger_.sites().of(rank))) {
    if (messenger_.said_goodbye_[each]) depart(each, {Kind::left_job});
    if (messenger_.departure(each) != nullptr) continue;
    suspects_.erase(each);
    grapevine_.count_out(each);
    contacts_[each].shunned = true;
    gone.push_back(each);
  }
  messenger_.record_departures(gone, {Kind::unreachable, detail});
  note_holding();
  check_witness();
}

}  // namespace plait
