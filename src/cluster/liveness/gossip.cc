// Brings notices (messages for all ranks) to every host by flooding. Each rank appends the notices
// that are new to it to a log, and sends the log to a few partners, which form a star and a ring.
// An excluded rank is leaving or gone, and is no longer chosen as a partner. Callers hold the event
// loop's lock; `handed_over_` is atomic since an exiting thread reads it without that lock.

#include "cluster/liveness/gossip.h"

#include <algorithm>
#include <utility>

#include "transport/transport.h"

namespace plait {
namespace {

// How long a notice stays in the log for new partners. Notices of departures (that a rank has left,
// has died or is unreachable) stay for good.
constexpr Duration kNoticeLifetime = std::chrono::minutes(5);

}  // namespace

bool Notice::was_sent_to(ProcessId rank) const {
  return rank / 8 < std::ssize(sent_directly) && (sent_directly[rank / 8] >> (rank % 8) & 1) != 0;
}

Gossip::Gossip(Loop& loop, const Topology& topology, ProcessId rank, int world_size,
               Delegate& delegate)
    : loop_(loop),
      topology_(topology),
      rank_(rank),
      delegate_(delegate),
      excluded_(world_size),
      last_number_(world_size) {
  schedule_poll();
}

void Gossip::on_world_formed() {
  world_formed_ = true;
  schedule_poll();
}

void Gossip::schedule_poll() {
  poll_due_ = true;
  loop_.activate(*this);
}

void Gossip::exclude(ProcessId rank) {
  if (rank == rank_ || excluded_[rank]) return;
  excluded_[rank] = true;
  schedule_poll();
}

void Gossip::append(ProcessId source, MessageKind kind, Bytes bytes) {
  const bool departure = kind == MessageKind::goodbye || kind == MessageKind::lost;
  const Time expiry = departure ? kNever : loop_.now() + kNoticeLifetime;
  log_.push_back({source, expiry, {bytes.begin(), bytes.end()}});
  schedule_poll();
}

void Gossip::publish(Envelope envelope, Bytes body, const std::vector<uint8_t>& sent_directly) {
  if (leaving_ && envelope.kind != MessageKind::goodbye) return;
  leaving_ = envelope.kind == MessageKind::goodbye;
  Writer notice;
  notice.put(rank_).put(++last_number_[rank_]).put(envelope).put_list(sent_directly);
  append(rank_, envelope.kind, notice.put_list(std::vector(body.begin(), body.end())).bytes());
}

void Gossip::on_message(ProcessId sender, MessageKind kind, Reader& body) {
  if (kind == MessageKind::gossip_ack) {
    handed_over_ = leaving_;
  } else if (kind == MessageKind::gossip_hello) {
    // Even an excluded rank is sent the log: it may be leaving, and looking for a rank that stays.
    partners_.try_emplace(sender, Partner{.greeted = true});
    schedule_poll();
  } else {
    while (!body.rest().empty()) read_notice(sender, body);
  }
}

void Gossip::read_notice(ProcessId sender, Reader& body) {
  const Bytes start = body.rest();
  const auto author = body.get<ProcessId>();
  const auto number = body.get<uint64_t>();
  const auto envelope = body.get<Envelope>();
  auto sent_directly = body.get_list<uint8_t>();
  const auto content = body.get_list<std::byte>();
  Reader::require(author >= 0 && author < std::ssize(excluded_));
  if (author == sender && envelope.kind == MessageKind::goodbye && !leaving_) {
    delegate_.send_gossip(sender, MessageKind::gossip_ack, {});
  }
  if (author == rank_ || number <= last_number_[author]) return;
  last_number_[author] = number;
  // Log it first, so that it precedes any notice that it causes. Remove it if it is malformed.
  const ptrdiff_t index = std::ssize(log_);
  append(sender, envelope.kind, start.first(start.size() - body.rest().size()));
  try {
    delegate_.on_notice({author, envelope, std::move(sent_directly), content});
  } catch (const Error&) {
    log_.erase(log_.begin() + index);
    throw;
  }
}

// The ranks of `host` that are not excluded. If it has none, those of the next host in the
// direction of `step` (1 or -1) that has some. The search ends, since a rank never excludes itself.
std::vector<Rank> Gossip::candidates_from(int host, int step) const {
  for (const int hosts = topology_.host_count();; host += step) {
    std::vector<Rank> ranks = topology_.members((host + hosts) % hosts);
    std::erase_if(ranks, [&](ProcessId rank) { return excluded_[rank]; });
    if (!ranks.empty()) return ranks;
  }
}

void Gossip::choose_partners() {
  const auto add = [&](ProcessId rank) {
    if (rank != rank_) partners_.try_emplace(rank);
  };
  const int host = topology_.own_host();
  const std::vector<Rank> local = candidates_from(host, /*step=*/1);
  add(local.front());
  if (local.front() == rank_) add(candidates_from(/*host=*/0, /*step=*/1).front());  // The star.
  if (!world_formed_) return;
  add(local.back());
  if (local.back() != rank_) return;
  for (const int step : {1, -1}) add(candidates_from(host + step, step).back());  // The ring.
}

void Gossip::send_log(ProcessId to, Partner& partner) {
  if (!std::exchange(partner.greeted, true)) {
    delegate_.send_gossip(to, MessageKind::gossip_hello, {});
  }
  std::vector<std::byte> batch;
  const auto send_batch = [&] {
    if (!batch.empty()) delegate_.send_gossip(to, MessageKind::gossip, std::exchange(batch, {}));
  };
  for (; partner.next_entry < log_.size(); ++partner.next_entry) {
    const LogEntry& entry = log_[partner.next_entry];
    if (entry.source == to) continue;
    if (sizeof(Envelope) + batch.size() + entry.bytes.size() > kMaxMessageBytes) send_batch();
    batch.insert(batch.end(), entry.bytes.begin(), entry.bytes.end());
  }
  send_batch();
}

// Call it only when all partners have been sent the whole log.
void Gossip::drop_expired_entries() {
  if (log_.size() < log_limit_) return;
  std::erase_if(log_, [now = loop_.now()](const LogEntry& entry) { return entry.expiry < now; });
  log_limit_ = std::max(log_limit_, 2 * log_.size());
  for (auto& [rank, partner] : partners_) partner.next_entry = log_.size();
}

bool Gossip::poll() {
  if (!std::exchange(poll_due_, false)) return false;
  if (!handed_over_) choose_partners();
  // Excluded partners get the log one last time, since a host must learn that it is unreachable.
  for (auto& [rank, partner] : partners_) send_log(rank, partner);
  std::erase_if(partners_, [&](const auto& partner) { return excluded_[partner.first]; });
  if (leaving_ && partners_.empty()) handed_over_ = true;
  drop_expired_entries();
  return true;
}

}  // namespace plait
