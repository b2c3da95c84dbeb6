#include "runtime/orders.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/text.h"

namespace plait {
namespace {

constexpr size_t kFragmentBytes = 64 << 10;
constexpr int kFragmentsPerPoll = 4;

// A worker's unanswered orders. The low marks are half of these.
constexpr size_t kHighWaterOrders = 1024;
constexpr size_t kHighWaterBytes = 256 << 20;

// For the next sync, which throws only the oldest.
constexpr size_t kKeptFailures = 1024;

}  // namespace

std::exception_ptr Receipt::error() const {
  if (loss) return Failure{loss->kind, name + ": " + loss->text, loss->ranks}.exception();
  if (failed.empty()) return nullptr;
  std::string text = failure_text;
  if (failed.size() > 1) text += "\n  instructions failed on " + describe_ranks(failed);
  return std::make_exception_ptr(InstructionError(text, failed_instruction, nullptr, failed));
}

Orders::Orders(Messenger& messenger) : messenger_(messenger) {
  messenger_.attach(kOrdersGroup, *this);
}

Orders::~Orders() { messenger_.loop().remove(*this); }

void Orders::set_role(Role role) {
  role_ = role;
  messenger_.loop().activate(*this);
}

Topics Orders::topics() const {
  const bool serving = role() == Role::worker && !ending_;
  return serving || !outgoing_.empty() || !backlogs_.empty() ? kMessageTopic : 0;
}

void Orders::post(Rank to, const Parcel& parcel) {
  if (loss_of(to)) return;
  outgoing_[to].parcels.push_back(parcel);
  flushed_.store(false, std::memory_order_relaxed);
  messenger_.loop().activate(*this);
}

bool Orders::poll() {
  bool progressed = false;
  for (auto entry = outgoing_.begin(); entry != outgoing_.end();) {
    auto& [rank, stream] = *entry;
    for (int i = 0; i < kFragmentsPerPoll && !stream.parcels.empty(); ++i) {
      const Bytes whole = stream.parcels.front().bytes();
      const uint64_t total = whole.size();
      const size_t size = std::min<size_t>(kFragmentBytes, total - stream.moved_bytes);
      if (!messenger_.has_room(rank, sizeof(total) + size)) break;
      messenger_.send(rank, kOrdersGroup, MessageKind::parcel, Urgency::lazy, bytes_of(total),
                      whole.subspan(stream.moved_bytes, size));
      progressed = true;
      stream.moved_bytes += size;
      if (stream.moved_bytes < total) continue;
      stream.parcels.pop_front();
      stream.moved_bytes = 0;
    }
    entry = stream.parcels.empty() ? outgoing_.erase(entry) : std::next(entry);
  }
  flushed_.store(outgoing_.empty(), std::memory_order_release);
  return progressed;
}

void Orders::on_message(Rank sender, MessageKind kind, Reader& body) {
  if (cancelled_) return;
  const bool is_answer = messenger_.rank() == kController;
  const auto total = body.get<uint64_t>();
  Reader::require(kind == MessageKind::parcel && total > 0 &&
                  (is_answer ? backlogs_.contains(sender) : sender == kController));
  Stream& stream = incoming_[sender];
  if (stream.parcels.empty()) stream.parcels.push_back(Parcel::blank(total));
  const std::span<std::byte> room = stream.parcels.front().bytes().subspan(stream.moved_bytes);
  Reader::require(body.rest().size() <= room.size());
  std::ranges::copy(body.rest(), room.begin());
  stream.moved_bytes += body.rest().size();
  if (body.rest().size() < room.size()) return;

  Parcel::Contents contents = stream.parcels.front().open();
  stream.parcels.pop_front();
  stream.moved_bytes = 0;
  Reader::require((contents.kind >= Parcel::Kind::result) == is_answer);
  if (is_answer) return on_answer(sender, std::move(contents));
  orders_.push_back(std::move(contents));
  has_news_.store(true, std::memory_order_release);
}

std::optional<Failure> Orders::loss_of(Rank rank) const {
  const Departure* const departure = messenger_.departure(rank);
  if (cancelled_ || departure == nullptr) return cancelled_;
  return Failure{Failure::Kind::peer, messenger_.describe(rank, *departure), {rank}};
}

void Orders::on_departures(std::span<const Rank> ranks) {
  for (const Rank rank : ranks) {
    const std::optional<Failure> loss = loss_of(rank);
    if (!loss) continue;
    lose(rank, *loss);
    if (rank != kController || ending_) continue;
    ending_ = {{loss->kind, "the controller, " + loss->text, loss->ranks},
               messenger_.departure(rank)->intended()};
    has_news_.store(true, std::memory_order_release);
  }
}

void Orders::cancel(const Failure& failure) {
  cancelled_ = failure;
  while (!backlogs_.empty()) lose(backlogs_.begin()->first, failure);
  lose(kController, failure);
  ending_ = {failure, false};
  has_news_.store(true, std::memory_order_release);
}

void Orders::lose(Rank worker, const Failure& failure) {
  outgoing_.erase(worker);
  incoming_.erase(worker);
  flushed_.store(outgoing_.empty(), std::memory_order_release);
  while (backlogs_.contains(worker)) {
    const std::shared_ptr<Receipt>& receipt = backlogs_[worker].entries.front().receipt;
    if (!receipt->loss) receipt->loss = failure;
    note_trouble(receipt);
    settle_oldest(worker);
  }
}

std::vector<Rank> Orders::all_workers() const {
  std::vector<Rank> ranks(messenger_.roster().size() - 1);
  std::iota(ranks.begin(), ranks.end(), kController + 1);
  return ranks;
}

std::shared_ptr<Receipt> Orders::issue(std::string name, const Parcel& parcel,
                                       std::vector<Rank> ranks) {
  auto receipt = std::make_shared<Receipt>();
  receipt->number = ++issued_;
  receipt->name = std::move(name);
  receipt->results.resize(ranks.size());
  receipt->answered.resize(ranks.size());
  receipt->unanswered = ranks.size();
  receipt->ranks = std::move(ranks);
  for (size_t index = 0; index < receipt->ranks.size(); ++index) {
    const Rank rank = receipt->ranks[index];
    Backlog& backlog = backlogs_[rank];
    backlog.entries.push_back({receipt, index, parcel.bytes().size()});
    backlog.size_bytes += parcel.bytes().size();
    backlog.full |=
        backlog.entries.size() >= kHighWaterOrders || backlog.size_bytes >= kHighWaterBytes;
    post(rank, parcel);
    if (const std::optional<Failure> loss = loss_of(rank)) lose(rank, *loss);
  }
  return receipt;
}

std::vector<Rank> Orders::full(const std::vector<Rank>& ranks) const {
  std::vector<Rank> found;
  for (const Rank rank : ranks) {
    const auto backlog = backlogs_.find(rank);
    if (backlog != backlogs_.end() && backlog->second.full) found.push_back(rank);
  }
  return found;
}

void Orders::on_answer(Rank worker, Parcel::Contents answer) {
  const Backlog::Entry& entry = backlogs_[worker].entries.front();
  Receipt& receipt = *entry.receipt;
  if (answer.kind == Parcel::Kind::result) {
    receipt.results[entry.index] = std::move(answer.values);
    return settle_oldest(worker);
  }
  Reader::require(answer.values.size() == 1 &&
                  std::holds_alternative<std::string>(answer.values[0]));
  if (receipt.failed.empty()) {
    receipt.failed_instruction = std::get<std::string>(answer.values[0]);
    receipt.failure_text = concat("on ", messenger_.roster()[worker].describe(), ", ", answer.text);
  }
  receipt.failed.insert(std::ranges::lower_bound(receipt.failed, worker), worker);
  note_trouble(entry.receipt);
  settle_oldest(worker);
}

void Orders::settle_oldest(Rank worker) {
  Backlog& backlog = backlogs_[worker];
  const Backlog::Entry entry = std::move(backlog.entries.front());
  backlog.entries.pop_front();
  backlog.size_bytes -= entry.size_bytes;
  if (backlog.full && backlog.entries.size() <= kHighWaterOrders / 2 &&
      backlog.size_bytes <= kHighWaterBytes / 2) {
    backlog.full = false;
    room_news_.fetch_add(1, std::memory_order_release);
  }
  if (backlog.entries.empty()) backlogs_.erase(worker);
  entry.receipt->answered[entry.index] = true;
  entry.receipt->unanswered.fetch_sub(1, std::memory_order_release);
}

void Orders::note_trouble(const std::shared_ptr<Receipt>& receipt) {
  if (receipt->troubled.exchange(true, std::memory_order_release)) return;
  std::erase_if(troubled_, [](const auto& earlier) { return earlier->reported; });
  if (troubled_.size() < kKeptFailures) troubled_.push_back(receipt);
}

std::exception_ptr Orders::take_failure() {
  std::vector<std::shared_ptr<Receipt>> receipts = std::exchange(troubled_, {});
  std::erase_if(receipts, [](const auto& receipt) { return receipt->reported; });
  return receipts.empty() ? nullptr : std::ranges::min(receipts, {}, &Receipt::number)->error();
}

WaitReport Orders::describe_wait(const Receipt& receipt) const {
  std::vector<Rank> late;
  for (size_t index = 0; index < receipt.ranks.size(); ++index) {
    if (!receipt.answered[index]) late.push_back(receipt.ranks[index]);
  }
  return describe_wait(receipt.name, std::move(late));
}

WaitReport Orders::describe_wait(const std::string& name, std::vector<Rank> late) const {
  WaitReport report{.subject = name, .missing = std::move(late), .who = "the controller"};
  if (report.missing.empty()) return report;
  std::ranges::sort(report.missing);
  const Rank first = report.missing[0];
  report.detail =
      concat("; rank ", first, " has not finished ", backlogs_.at(first).entries[0].receipt->name);
  return report;
}

std::optional<Parcel::Contents> Orders::take_order() {
  if (ending_ && !ending_->intended) orders_.clear();
  if (orders_.empty()) return std::nullopt;
  Parcel::Contents order = std::move(orders_.front());
  orders_.pop_front();
  has_news_.store(!orders_.empty() || ending_, std::memory_order_relaxed);
  return order;
}

}  // namespace plait
