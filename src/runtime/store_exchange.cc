// Lets the ranks of a job that has yet to form talk through the program's key-value store: each
// sends rank 0 a text, and rank 0 answers all. Keys hold random words, so that leftovers of earlier
// attempts do no harm. One thread uses an exchange, so there is no lock.

#include "runtime/store_exchange.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <sstream>
#include <thread>
#include <utility>

#include "base/blocking_wait.h"
#include "base/random.h"
#include "base/text.h"
#include "cluster/protocol.h"
#include "rendezvous/launch.h"
#include "runtime/standalone_loop.h"

namespace plait {
namespace {

constexpr const char* kRoundKey = "plait/round";

std::string key_in(const std::string& round, const std::string& name) {
  return "plait/" + round + '/' + name;
}

// The loop of the exchange's wait. The process has no runtime yet, or only one of another job.
class WaitLoop final : private PendingOperations::Peers {
 public:
  WaitLoop(const Launch& launch, const WarningPolicy& warnings,
           const std::function<void()>& check_interrupt)
      : launch_(launch) {
    loop().pending().set_rank(launch.rank);
    loop().pending().set_warnings(warnings);
    loop().pending().set_interrupt_check(check_interrupt);
    loop().pending().set_peers(this);
  }

  Loop& loop() { return standalone_.loop(); }

  // Answers `plait status` from now on. This starts a thread.
  void serve_status() {
    if (standalone_.serves_status()) return;
    standalone_.start();
    standalone_.serve_status(launch_.rank, launch_.size);
  }

 private:
  // Lists a few ranks one by one, as PyTorch's messages do, and many in ranges.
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
  StandaloneLoop standalone_;
};

}  // namespace

std::vector<Rank> parse_ranks(const std::string& text) {
  std::istringstream words(text);
  words.imbue(std::locale::classic());
  return {std::istream_iterator<Rank>(words), std::istream_iterator<Rank>()};
}

StoreExchange::StoreExchange(const ContextOptions& options, const Settings& settings)
    : options_(options),
      settings_(settings),
      store_(options.store),
      rank_(options.rank.value_or(-1)),
      size_(options.size.value_or(0)) {
  if (!store_.set || !store_.find) throw ArgumentError("a store needs both set and find");
  if (rank_ < 0 || rank_ >= size_ || size_ > kMaxRanks) {
    throw ArgumentError(
        str_format("a store needs a size of 1 to {} and a rank below it", kMaxRanks));
  }
}

// Polls, because the waits of PyTorch's stores ignore signals and log every timeout.
void StoreExchange::poll_until(const std::function<bool()>& done,
                               const std::function<std::vector<Rank>()>& late) {
  constexpr Seconds kShortestPause = std::chrono::milliseconds(1);
  WaitLoop wait_loop({rank_, size_}, {.after = settings_.warn_after}, options_.check_interrupt);
  BlockingWait wait(wait_loop.loop(), settings_.timeout);
  const auto report = [&] {
    return WaitReport{.subject = "meeting through the store",
                      .missing = late(),
                      .detail = " to " + store_.purpose};
  };
  while (!done()) {
    if (const std::optional<Failure> failure = wait.check(report)) failure->raise();
    if (wait.waited() > kTick) wait_loop.serve_status();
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

// The ranks that rank 0 lists as late. Rank 0 itself is late if it has not seen this rank's
// request.
std::vector<Rank> StoreExchange::late_in(const std::string& round) const {
  const std::string list = round.empty() ? "" : store_.find(key_in(round, "late")).value_or("");
  const std::vector<Rank> late = parse_ranks(list);
  const auto is_peer = [&](Rank rank) { return rank != rank_ && rank >= 0 && rank < size_; };
  return !late.empty() && std::ranges::all_of(late, is_peer) ? late : std::vector<Rank>{0};
}

}  // namespace plait
