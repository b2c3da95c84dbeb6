#include "collective/point_to_point.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "collective/pieces.h"
#include "plait/group.h"

namespace plait {
namespace {

// Data travels with its offer up to this size, and only for so many sends at a time, since the
// receiver keeps it until it is matched.
constexpr size_t kEagerBytes = 16 << 10;
constexpr size_t kEagerSends = 64;

constexpr size_t kFragmentBytes = 64 << 10;
constexpr int kFragmentsPerPoll = 4;

// Takes the first entry under `tag` that `fits`.
template <typename Entry, typename Fits>
std::optional<Entry> take(std::unordered_map<int64_t, std::list<Entry>>& entries, int64_t tag,
                          Fits fits) {
  const auto list = entries.find(tag);
  if (list == entries.end()) return std::nullopt;
  const auto found = std::ranges::find_if(list->second, fits);
  if (found == list->second.end()) return std::nullopt;
  std::optional<Entry> entry = std::move(*found);
  list->second.erase(found);
  if (list->second.empty()) entries.erase(list);
  return entry;
}

std::string describe_end(const Call& call) {
  return call.refusal.empty() ? describe(call.type, call.data.count) : "refused: " + call.refusal;
}

}  // namespace

size_t PointToPoint::Transfer::size_bytes() const {
  return request.call.data.count * plait::size_bytes(request.call.type);
}

void PointToPoint::send(Request request, Rank peer, int64_t tag) {
  const uint64_t id = ++last_id_;
  Transfer& send = sends_.emplace(id, Transfer{std::move(request), peer, tag}).first->second;
  const Call& call = send.request.call;
  const bool refused = !call.refusal.empty();
  const bool eager = !refused && (send.size_bytes() == 0 || (send.size_bytes() <= kEagerBytes &&
                                                             sends_.size() <= kEagerSends));
  Bytes body;
  if (refused) body = std::as_bytes(std::span(call.refusal));
  if (eager) body = {call.data.data, send.moved_bytes = send.size_bytes()};
  const OfferHead head{id, tag, call.data.count, call.type, refused, eager};
  channel_.send(peer, MessageKind::offer, Urgency::lazy, bytes_of(head), body);
  if (is_deserted(send)) check_peers();
}

void PointToPoint::recv(Request request, Rank peer, int64_t tag) {
  Transfer receive{std::move(request), peer, tag};
  const auto offer = take(offers_, tag, [&](const Offer& waiting) {
    return (peer == kAnySource || peer == waiting.sender) &&
           channel_.departure(waiting.sender) == nullptr;
  });
  if (offer) return match(std::move(receive), offer->sender, offer->head, offer->body);
  ++receive_count_;
  if (is_deserted(receives_[tag].emplace_back(std::move(receive)))) check_peers();
}

void PointToPoint::on_message(Rank member, MessageKind kind, Reader& body) {
  if (kind == MessageKind::offer) return on_offer(member, body);
  if (kind == MessageKind::data) return on_data(member, body);
  const auto id = body.get<uint64_t>();
  const auto send = sends_.find(id);
  Reader::require(send != sends_.end() && send->second.peer == member);
  if (kind == MessageKind::accept && send->second.moved_bytes < send->second.size_bytes()) {
    return accepted_[member].push_back(id);
  }
  if (kind == MessageKind::reject) {
    services_.finish(send->second.request, Failure::read(body));
  } else {
    succeed(send->second);
  }
  sends_.erase(send);
}

void PointToPoint::on_offer(Rank sender, Reader& body) {
  const auto head = body.get<OfferHead>();
  Reader::require(static_cast<size_t>(head.type) < kDataTypeCount);
  auto receive = take(receives_, head.tag, [&](const Transfer& posted) {
    return posted.peer == kAnySource || posted.peer == sender;
  });
  if (!receive) {
    return offers_[head.tag].push_back({sender, head, {body.rest().begin(), body.rest().end()}});
  }
  --receive_count_;
  match(std::move(*receive), sender, head, body.rest());
}

void PointToPoint::match(Transfer receive, Rank sender, const OfferHead& offer, Bytes body) {
  const Call& call = receive.request.call;
  if (offer.refused != 0 || !call.refusal.empty() || offer.type != call.type ||
      offer.count != call.data.count ||
      (offer.has_data != 0 && body.size() != receive.size_bytes())) {
    const std::string_view reason(reinterpret_cast<const char*>(body.data()), body.size());
    const Failure failure{
        Failure::Kind::mismatch,
        concat("ranks disagree on a message with tag ", offer.tag, " in ", channel_.title(),
               "\n  rank ", channel_.members()[sender], ": send(",
               offer.refused != 0 ? concat("refused: ", reason)
                                  : plait::describe(offer.type, offer.count),
               ")\n  rank ", channel_.messenger().rank(), ": recv(", describe_end(call), ')')};
    Writer explanation;
    failure.write(explanation);
    channel_.send(sender, MessageKind::reject, Urgency::lazy, bytes_of(offer.id),
                  explanation.bytes());
    return services_.finish(receive.request, failure);
  }
  receive.peer = sender;
  channel_.send(sender, MessageKind::accept, Urgency::lazy, bytes_of(offer.id));
  if (offer.has_data == 0) {
    arriving_.emplace(std::pair(sender, offer.id), std::move(receive));
    return;
  }
  copy_bytes(call.data.data, body.data(), body.size());
  finish_receive(receive);
}

void PointToPoint::on_data(Rank sender, Reader& body) {
  const auto entry = arriving_.find({sender, body.get<uint64_t>()});
  Reader::require(entry != arriving_.end());
  Transfer& receive = entry->second;
  note_fragment(receive);
  const Bytes fragment = body.rest();
  Reader::require(fragment.size() <= receive.size_bytes() - receive.moved_bytes);
  copy_bytes(receive.request.call.data.data + receive.moved_bytes, fragment.data(),
             fragment.size());
  receive.moved_bytes += fragment.size();
  if (receive.moved_bytes < receive.size_bytes()) return;
  finish_receive(receive);
  arriving_.erase(entry);
}

void PointToPoint::note_fragment(Transfer& transfer) const {
  if (services_.trace.on() && transfer.moved_bytes == 0) {
    transfer.first_fragment = services_.loop().now();
  }
}

void PointToPoint::succeed(Transfer& transfer) {
  if (services_.trace.on()) {
    const Call& call = transfer.request.call;
    const Time now = services_.loop().now();
    services_.trace.record(
        "message", name(call.operation), std::min(transfer.first_fragment, now), now,
        concat(describe_end(call), ", ", call.size_bytes(), " bytes, tag ", transfer.tag),
        concat(channel_.name(), call.operation == Operation::send ? ", to rank " : ", from rank ",
               channel_.members()[transfer.peer]),
        static_cast<uint64_t>(channel_.id()));
  }
  services_.finish(transfer.request, std::nullopt);
}

void PointToPoint::finish_receive(Transfer& receive) {
  receive.request.call.unpack_outputs();
  receive.request.completion->source = receive.peer;
  succeed(receive);
}

// Returns whether anything was sent.
bool PointToPoint::stream(Transfer& send, uint64_t id) {
  int fragments = 0;
  for (; fragments < kFragmentsPerPoll && send.moved_bytes < send.size_bytes(); ++fragments) {
    const size_t size = std::min(kFragmentBytes, send.size_bytes() - send.moved_bytes);
    if (!channel_.has_room(send.peer, sizeof(id) + size)) break;
    note_fragment(send);
    channel_.send(send.peer, MessageKind::data, Urgency::lazy, bytes_of(id),
                  {send.request.call.data.data + send.moved_bytes, size});
    send.moved_bytes += size;
  }
  return fragments > 0;
}

bool PointToPoint::poll() {
  bool progressed = false;
  for (auto queue = accepted_.begin(); queue != accepted_.end();) {
    const uint64_t id = queue->second.front();
    Transfer& send = sends_.at(id);
    progressed |= stream(send, id);
    if (send.moved_bytes == send.size_bytes()) {
      succeed(send);
      sends_.erase(id);
      queue->second.pop_front();
    }
    queue = queue->second.empty() ? accepted_.erase(queue) : std::next(queue);
  }
  return progressed;
}

// Visits the pending transfers until `visit` says yes.
template <typename Self, typename Visit>
const PointToPoint::Transfer* PointToPoint::find_transfer(Self& self, Visit visit) {
  for (auto& [id, send] : self.sends_) {
    if (visit(send)) return &send;
  }
  for (auto& [id, receive] : self.arriving_) {
    if (visit(receive)) return &receive;
  }
  for (auto& [tag, list] : self.receives_) {
    for (auto& receive : list) {
      if (visit(receive)) return &receive;
    }
  }
  return nullptr;
}

// A receive from any source may have needed a member that died, but not one that chose to leave.
bool PointToPoint::is_deserted(const Transfer& transfer) const {
  const std::vector<Rank>& gone = channel_.gone();
  if (gone.empty()) return false;
  if (transfer.peer != kAnySource) return channel_.departure(transfer.peer) != nullptr;
  return std::ssize(gone) == channel_.size() - 1 || std::ranges::any_of(gone, [&](Rank member) {
           return !channel_.departure(member)->intended();
         });
}

Stall PointToPoint::stall(const Transfer& transfer) const {
  const Call& call = transfer.request.call;
  Stall stall{concat("a message with tag ", transfer.tag),
              concat(name(call.operation), '(', describe_end(call), ')'),
              {channel_.self()},
              {}};
  if (transfer.peer != kAnySource) {
    stall.missing = {transfer.peer};
  } else if (channel_.size() == 2) {
    stall.missing = {1 - channel_.self()};
  } else {
    stall.detail = " for any rank";
  }
  return stall;
}

bool PointToPoint::is_awaited(Operation operation, Rank member) const {
  return find_transfer(*this, [&](const Transfer& transfer) {
           const bool needs_member =
               transfer.peer == member || (transfer.peer == kAnySource && channel_.size() == 2);
           return needs_member && transfer.request.call.operation == operation &&
                  transfer.request.completion->operation.started();
         }) != nullptr;
}

void PointToPoint::check_peers() {
  const Transfer* const lost =
      find_transfer(*this, [&](const Transfer& t) { return is_deserted(t); });
  if (lost == nullptr) return;
  const Stall stalled = stall(*lost);
  channel_.fail(
      stalled.deserted(channel_, stalled.missing.empty() ? channel_.gone() : stalled.missing));
}

std::optional<WaitReport> PointToPoint::describe(const PendingOperation& operation) const {
  const Transfer* const found = find_transfer(*this, [&](const Transfer& transfer) {
    return &transfer.request.completion->operation == &operation;
  });
  if (found == nullptr) return std::nullopt;
  return stall(*found).report(channel_);
}

void PointToPoint::fail_all(const Failure& failure) {
  find_transfer(*this, [&](Transfer& transfer) {
    services_.finish(transfer.request, failure);
    return false;
  });
  sends_.clear();
  accepted_.clear();
  receives_.clear();
  offers_.clear();
  receive_count_ = 0;
  arriving_.clear();
}

}  // namespace plait
