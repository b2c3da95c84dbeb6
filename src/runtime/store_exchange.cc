#include "runtime/store_exchange.h"

#include <algorithm>
#include <numeric>
#include <sstream>
#include <thread>
#include <utility>

#include "base/blocking_wait.h"
#include "base/text.h"
#include "cluster/protocol.h"
#include "runtime/status.h"
#include "transport/key.h"

namespace plait {
namespace {

constexpr const char* kRoundKey = "plait/round";

std::string key_in(const std::string& round, const std::string& name) {
  return "plait/" + round + '/' + name;
}

// A loop for the wait of a process that has no runtime yet, or has one with other ranks.
class WaitingRoom final : private PendingOperations::Peers {
 public:
  WaitingRoom(const Launch& launch, const WarningPolicy& warnings,
              const std::function<void()>& check_interrupt)
      : launch_(launch), loop_(clock_, doorbell_, [this] { poller_.wake(); }) {
    loop_.pending().set_rank(launch.rank);
    loop_.pending().set_warnings(warnings);
    loop_.pending().set_interrupt_check(check_interrupt);
    loop_.pending().set_peers(this);
  }
  ~WaitingRoom() override {
    poller_.stop();
    const Loop::Access access(loop_);
    desk_.reset();
  }

  Loop& loop() { return loop_; }

  // Answers `plait status` from now on, which takes a thread.
  void open_to_view() {
    if (desk_) return;
    poller_.start(loop_);
    const Loop::Access access(loop_);
    desk_.emplace(poller_, loop_, launch_);
  }

 private:
  // A few one by one, as PyTorch's messages do; many in ranges.
  std::string describe(std::span<const Rank> ranks) const override {
    if (ranks.size() == 1 || ranks.size() > 8) return describe_ranks(ranks);
    std::string text;
    for (const Rank rank : ranks) text += (text.empty() ? "ranks " : ", ") + std::to_string(rank);
    return text;
  }
  void probe(std::span<const Rank> /*ranks*/) override {}
  std::optional<PendingOperations::RootCause> root_cause(std::span<const Rank> /*missing*/,
                                                         Seconds /*waited*/) const override {
    return std::nullopt;
  }

  const Launch launch_;
  SystemClock clock_;
  Doorbell doorbell_;
  Poller poller_;
  Loop loop_;
  std::optional<StatusDesk> desk_;
};

}  // namespace

StoreExchange::StoreExchange(const ContextOptions& options, Seconds timeout, WarningPolicy warnings)
    : options_(options),
      store_(options.store),
      rank_(options.rank.value_or(-1)),
      size_(options.size.value_or(0)),
      timeout_(timeout),
      warnings_(std::move(warnings)) {
  if (!store_.set || !store_.find) throw ArgumentError("a store needs both set and find");
  if (rank_ < 0 || rank_ >= size_ || size_ > kMaxRanks) {
    throw ArgumentError(concat("a store needs a size of 1 to ", kMaxRanks, " and a rank below it"));
  }
}

// Polls, because the waits of PyTorch's stores are deaf to signals and log every timeout.
void StoreExchange::poll_until(const std::function<bool()>& done, const Late& late) {
  constexpr Seconds kShortestPause = std::chrono::milliseconds(1);
  WaitingRoom room({rank_, size_}, warnings_, options_.check_interrupt);
  BlockingWait wait(room.loop(), timeout_);
  const auto report = [&] {
    return WaitReport{.subject = "meeting through the store",
                      .missing = late(),
                      .detail = " to " + store_.purpose};
  };
  while (!done()) {
    if (const std::optional<Failure> failure = wait.check(report)) failure->raise();
    if (wait.waited() > kTick) room.open_to_view();
    std::this_thread::sleep_for(std::clamp<Seconds>(wait.waited() / 8, kShortestPause, kTick));
  }
}

std::vector<std::string> StoreExchange::gather(const std::string& own) {
  const std::string round = random_hex();
  store_.set(kRoundKey, round);
  std::vector<Rank> late(size_ - 1);
  std::iota(late.begin(), late.end(), 1);
  std::vector<std::string> requests(size_);
  const auto has_asked = [&](Rank rank) {
    std::optional<std::string> request = store_.find(key_in(round, std::to_string(rank)));
    if (request) requests[rank] = std::move(*request);
    return !requests[rank].empty();
  };
  bool listed = false;
  const auto all_have_asked = [&] {
    const bool changed = std::erase_if(late, has_asked) != 0;
    if (late.empty()) return true;
    if (!std::exchange(listed, true) || changed) {
      std::string list;
      for (const Rank rank : late) list += std::to_string(rank) + ' ';
      store_.set(key_in(round, "late"), list);
    }
    return false;
  };
  poll_until(all_have_asked, [&] { return late; });

  std::vector<std::string> texts = {own};
  for (Rank rank = 1; rank < size_; ++rank) {
    // Read afresh, since a rank may have given up and asked again meanwhile.
    has_asked(rank);
    const std::string& request = requests[rank];
    const size_t space = request.find(' ');
    Reader::require(space != std::string::npos);
    answer_keys_.push_back(request.substr(0, space));
    texts.push_back(request.substr(space + 1));
  }
  return texts;
}

void StoreExchange::answer(const std::string& text) const {
  for (const std::string& key : answer_keys_) store_.set(key, text);
}

std::string StoreExchange::ask(const std::string& own) {
  const std::string answer_key = "plait/" + random_hex();
  std::string asked_in;
  std::string answer;
  const auto answered = [&] {
    const std::optional<std::string> round = store_.find(kRoundKey);
    if (!round) return false;
    if (*round != asked_in) {
      store_.set(key_in(*round, std::to_string(rank_)), answer_key + ' ' + own);
      asked_in = *round;
    }
    answer = store_.find(answer_key).value_or("");
    return !answer.empty();
  };
  poll_until(answered, [&] { return late_in(asked_in); });
  return answer;
}

// Rank 0 itself is late if it has not seen this rank's request.
std::vector<Rank> StoreExchange::late_in(const std::string& round) const {
  std::istringstream list(round.empty() ? "" : store_.find(key_in(round, "late")).value_or(""));
  list.imbue(std::locale::classic());
  std::vector<Rank> late;
  for (Rank rank = 0; list >> rank;) {
    if (rank == rank_ || rank < 0 || rank >= size_) return {0};
    late.push_back(rank);
  }
  return late.empty() ? std::vector<Rank>{0} : late;
}

}  // namespace plait
