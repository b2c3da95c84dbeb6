// Carries the controller's requests from rank 0 to the workers, and their responses back, in
// fragments. A worker responds in order, so each response belongs to the oldest request in that
// worker's backlog. Callers hold the event loop's lock, which guards all state; waiting threads
// poll the atomics.

#include "controller/rpc/controller_rpc.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/text.h"

namespace plait {
namespace {

// A worker's backlog is full from either of these marks, until its requests and its bytes have both
// fallen to half their marks.
constexpr size_t kHighWaterRequests = 1024;
constexpr size_t kHighWaterBytes = 256 << 20;

// How many failed requests are kept for the next sync, which throws only the oldest.
constexpr size_t kKeptFailures = 1024;

// How long the controller may take to learn of a loss that a worker has already seen.
constexpr Duration kLossDelay = std::chrono::seconds(1);

}  // namespace

std::exception_ptr PendingRpc::error() const {
  if (loss) return Failure{loss->kind, name + ": " + loss->text, loss->ranks}.exception();
  if (failed.empty()) return nullptr;
  std::string text = failure_text;
  if (failed.size() > 1) text += "\n  instructions failed on " + describe_ranks(failed);
  return std::make_exception_ptr(InstructionError(text, failed_instruction, nullptr, failed));
}

ControllerRpc::ControllerRpc(Messenger& messenger) : messenger_(messenger) {
  messenger_.mailboxes().attach(kControllerGroup, *this);
}

ControllerRpc::~ControllerRpc() { messenger_.loop().remove(*this); }

void ControllerRpc::set_role(Role role) {
  role_ = role;
  messenger_.loop().activate(*this);
}

Topics ControllerRpc::topics() const {
  const bool serving = role() == Role::worker && !ending_;
  return serving || !outgoing_.empty() || !backlogs_.empty() ? kMessageTopic : 0;
}

void ControllerRpc::send(ProcessId to, const RpcMessage& message) {
  if (loss_of(to)) return;
  outgoing_[to].push(message.bytes(), message);
  flushed_.store(false, std::memory_order_relaxed);
  messenger_.loop().activate(*this);
}

bool ControllerRpc::poll() {
  bool progressed = false;
  for (auto entry = outgoing_.begin(); entry != outgoing_.end();) {
    const ProcessId rank = entry->first;
    const auto send = [&](const RpcMessage& message, Bytes fragment, Bytes) {
      const uint64_t total = message.bytes().size();
      if (!messenger_.has_room(rank, sizeof(total) + fragment.size())) return false;
      messenger_.send(rank, kControllerGroup, MessageKind::rpc, Urgency::lazy, bytes_of(total),
                      fragment);
      return true;
    };
    progressed |= entry->second.pump({}, send, [](const RpcMessage&) {});
    entry = entry->second.empty() ? outgoing_.erase(entry) : std::next(entry);
  }
  flushed_.store(outgoing_.empty(), std::memory_order_release);
  return progressed;
}

void ControllerRpc::on_message(ProcessId sender, MessageKind kind, Reader& body) {
  if (cancelled_ || phase_ == Phase::moved) return;
  const bool is_response = messenger_.rank() == kController;
  const auto total = body.get<uint64_t>();
  Reader::require(kind == MessageKind::rpc && total > 0 &&
                  (is_response ? backlogs_.contains(sender) : sender == kController));
  StreamReceiver<RpcMessage>& stream = incoming_[sender];
  if (stream.empty()) {
    const RpcMessage message(total);
    stream.post(message.bytes(), message);
  }
  stream.receive(body.rest(),
                 [&](const RpcMessage& message) { on_complete(sender, message.decode()); });
}

void ControllerRpc::on_complete(ProcessId sender, RpcMessage::Contents contents) {
  const bool is_response = messenger_.rank() == kController;
  Reader::require(contents.is_response() == is_response);
  if (is_response) return on_response(sender, std::move(contents));
  requests_.push_back(std::move(contents));
  has_request_or_end_.store(true, std::memory_order_release);
}

// Why `rank` cannot be reached, if it cannot: it has died or left, or this context has closed.
std::optional<Failure> ControllerRpc::loss_of(ProcessId rank) const {
  const Departure* const departure = messenger_.roster().departure(rank);
  if (cancelled_ || departure == nullptr) return cancelled_;
  return Failure{Failure::Kind::peer, messenger_.roster().describe(rank, *departure), {rank}};
}

void ControllerRpc::on_departures(std::span<const Rank> ranks) {
  for (const ProcessId rank : ranks) {
    const std::optional<Failure> loss = loss_of(rank);
    if (!loss) continue;
    fail_backlog(rank, *loss);
    if (rank != kController || ending_) continue;
    ending_ = {{loss->kind, "the controller, " + loss->text, loss->ranks},
               messenger_.roster().departure(rank)->intended()};
    has_request_or_end_.store(true, std::memory_order_release);
  }
}

void ControllerRpc::cancel(const Failure& failure) {
  cancelled_ = failure;
  while (!backlogs_.empty()) fail_backlog(backlogs_.begin()->first, failure);
  fail_backlog(kController, failure);
  ending_ = {failure, false};
  has_request_or_end_.store(true, std::memory_order_release);
}

void ControllerRpc::fail_backlog(ProcessId worker, const Failure& failure) {
  outgoing_.erase(worker);
  incoming_.erase(worker);
  flushed_.store(outgoing_.empty(), std::memory_order_release);
  while (backlogs_.contains(worker)) {
    const std::shared_ptr<PendingRpc>& pending = backlogs_[worker].entries.front().pending;
    if (!pending->loss) pending->loss = failure;
    record_error(pending);
    finish_oldest(worker);
  }
}

std::vector<Rank> ControllerRpc::all_workers() const {
  std::vector<Rank> ranks(messenger_.roster().size() - 1);
  std::iota(ranks.begin(), ranks.end(), kController + 1);
  return ranks;
}

std::shared_ptr<PendingRpc> ControllerRpc::issue(std::string name, const RpcMessage& message,
                                                 std::vector<Rank> ranks) {
  auto pending = std::make_shared<PendingRpc>();
  pending->number = ++issued_;
  pending->name = std::move(name);
  pending->results.resize(ranks.size());

  pending->unanswered = ranks.size();
  pending->ranks = std::move(ranks);
  for (size_t index = 0; index < pending->ranks.size(); ++index) {
    const ProcessId rank = pending->ranks[index];
    Backlog& backlog = backlogs_[rank];
    backlog.entries.push_back({pending, index, message.bytes().size()});
    backlog.size_bytes += message.bytes().size();
    backlog.full |=
        backlog.entries.size() >= kHighWaterRequests || backlog.size_bytes >= kHighWaterBytes;
    send(rank, message);
    if (const std::optional<Failure> loss = loss_of(rank)) fail_backlog(rank, *loss);
  }
  return pending;
}

std::shared_ptr<PendingRpc> ControllerRpc::refuse(std::string name, Failure loss) {
  auto pending = std::make_shared<PendingRpc>();
  pending->number = ++issued_;
  pending->name = std::move(name);
  pending->loss = std::move(loss);
  pending->sent = false;
  record_error(pending);
  return pending;
}

void ControllerRpc::set_phase(Phase phase) {
  phase_ = phase;
  room_epoch_.fetch_add(1, std::memory_order_release);
  messenger_.loop().wakeup().notify();
}

ControllerRpc::History ControllerRpc::history() const {
  History history{issued_, failed_rpcs_};
  std::erase_if(history.failed, [](const auto& pending) { return pending->loss.has_value(); });
  return history;
}

void ControllerRpc::continue_from(History history) {
  issued_ = history.issued;
  failed_rpcs_ = std::move(history.failed);
}

void ControllerRpc::commit(const std::vector<Rank>& survivors) {
  const RpcMessage message = RpcMessage::encode(RpcMessage::Kind::commit);
  for (const ProcessId rank : survivors) send(rank, message);
  while (!backlogs_.empty()) {
    const ProcessId rank = backlogs_.begin()->first;
    const Departure left{Departure::Kind::left_job};
    fail_backlog(rank, {Failure::Kind::peer, messenger_.roster().describe(rank, left), {rank}});
  }
}

std::vector<Rank> ControllerRpc::full(const std::vector<Rank>& ranks) const {
  std::vector<Rank> found;
  for (const ProcessId rank : ranks) {
    const auto backlog = backlogs_.find(rank);
    if (backlog != backlogs_.end() && backlog->second.full) found.push_back(rank);
  }
  return found;
}

void ControllerRpc::on_response(ProcessId worker, RpcMessage::Contents response) {
  const Backlog::Entry& entry = backlogs_[worker].entries.front();
  PendingRpc& pending = *entry.pending;
  if (response.kind == RpcMessage::Kind::result) {
    pending.results[entry.index] = std::move(response.values);
    return finish_oldest(worker);
  }
  Reader::require(!response.values.empty() &&
                  std::holds_alternative<std::string>(response.values[0]));
  if (pending.failed.empty()) {
    pending.failed_instruction = std::get<std::string>(response.values[0]);
    pending.failure_text =
        str_format("on {}, {}", messenger_.roster()[worker].describe(), response.text);
  }
  pending.failed.insert(std::ranges::lower_bound(pending.failed, worker), worker);
  // A worker's collective can fail because another worker has died, before the controller knows of
  // the death. The future must then throw PeerError, so the error is held back until the other
  // worker is lost or answers, or for kLossDelay.
  const auto may_be_lost = [&](const Value& value) {
    const auto* const rank = std::get_if<int64_t>(&value);
    return rank != nullptr && *rank != worker && awaits(pending, static_cast<Rank>(*rank));
  };
  if (std::ranges::any_of(response.values, may_be_lost)) {
    held_errors_.emplace_back(messenger_.loop().now() + kLossDelay, entry.pending);
  } else {
    record_error(entry.pending);
  }
  finish_oldest(worker);
}

void ControllerRpc::tick(Time now) {
  for (; !held_errors_.empty() && held_errors_.front().first <= now; held_errors_.pop_front()) {
    if (const auto pending = held_errors_.front().second.lock()) record_error(pending);
  }
}

// Whether the request went to that worker, which has not answered it.
bool ControllerRpc::awaits(const PendingRpc& pending, ProcessId worker) const {
  const auto backlog = backlogs_.find(worker);
  return backlog != backlogs_.end() && has_rank(pending.ranks, worker) &&
         backlog->second.entries[0].pending->number <= pending.number;
}

void ControllerRpc::finish_oldest(ProcessId worker) {
  Backlog& backlog = backlogs_[worker];
  const Backlog::Entry entry = std::move(backlog.entries.front());
  backlog.entries.pop_front();
  backlog.size_bytes -= entry.size_bytes;
  if (backlog.full && backlog.entries.size() <= kHighWaterRequests / 2 &&
      backlog.size_bytes <= kHighWaterBytes / 2) {
    backlog.full = false;
    room_epoch_.fetch_add(1, std::memory_order_release);
  }
  if (backlog.entries.empty()) backlogs_.erase(worker);
  if (backlogs_.empty()) held_errors_.clear();

  if (entry.pending->unanswered == 1 && !entry.pending->failed.empty()) record_error(entry.pending);
  entry.pending->unanswered.fetch_sub(1, std::memory_order_release);
}

void ControllerRpc::record_error(const std::shared_ptr<PendingRpc>& pending) {
  if (pending->has_error.exchange(true, std::memory_order_release)) return;
  std::erase_if(failed_rpcs_, [](const auto& earlier) { return earlier->reported.load(); });
  if (failed_rpcs_.size() < kKeptFailures) failed_rpcs_.push_back(pending);
}

std::exception_ptr ControllerRpc::take_failure() {
  std::vector<std::shared_ptr<PendingRpc>> failed = std::exchange(failed_rpcs_, {});
  std::erase_if(failed, [](const auto& pending) { return pending->reported.load(); });
  return failed.empty() ? nullptr : std::ranges::min(failed, {}, &PendingRpc::number)->error();
}

WaitReport ControllerRpc::describe_wait(const PendingRpc& pending) const {
  std::vector<Rank> late = pending.ranks;
  std::erase_if(late, [&](ProcessId worker) {
    const auto backlog = backlogs_.find(worker);
    return backlog == backlogs_.end() ||
           backlog->second.entries[0].pending->number > pending.number;
  });
  return describe_wait(pending.name, std::move(late));
}

WaitReport ControllerRpc::describe_wait(const std::string& name, std::vector<Rank> late) const {
  WaitReport report{.subject = name, .missing = std::move(late), .who = "the controller"};
  if (report.missing.empty()) {
    if (phase_ == Phase::paused) report.detail = " for replace() on another thread";
    return report;
  }
  std::ranges::sort(report.missing);
  const Rank first = report.missing[0];
  report.detail = str_format("; rank {} has not finished {}", first,
                             backlogs_.at(first).entries[0].pending->name);
  return report;
}

std::optional<RpcMessage::Contents> ControllerRpc::take_request() {
  if (ending_ && !ending_->intended) requests_.clear();
  if (requests_.empty()) return std::nullopt;
  RpcMessage::Contents request = std::move(requests_.front());
  requests_.pop_front();
  has_request_or_end_.store(!requests_.empty() || ending_, std::memory_order_relaxed);
  return request;
}

}  // namespace plait
