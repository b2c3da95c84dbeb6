#include "runtime/store_exchange.h"

#include <algorithm>
#include <numeric>
#include <sstream>
#include <thread>
#include <utility>

#include "base/text.h"
#include "cluster/protocol.h"
#include "transport/key.h"

namespace plait {
namespace {

constexpr const char* kRoundKey = "plait/round";

std::string key_in(const std::string& round, const std::string& name) {
  return "plait/" + round + '/' + name;
}

// A few one by one, as PyTorch's messages do; many in ranges.
std::string name_ranks(const std::vector<Rank>& ranks) {
  if (ranks.size() == 1 || ranks.size() > 8) return describe_ranks(ranks);
  std::string text;
  for (const Rank rank : ranks) text += (text.empty() ? "ranks " : ", ") + std::to_string(rank);
  return text;
}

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
  const SystemClock clock;
  Patience patience;
  patience.limit(clock.now(), timeout_);
  while (!done()) {
    const Time now = clock.now();
    if (const auto verdict = patience.check(now, warnings_);
        verdict != Patience::Verdict::keep_waiting) {
      const std::vector<Rank> ranks = late();
      const std::string text = concat("rank ", rank_, " waited ", describe(patience.waited(now)),
                                      " for ", name_ranks(ranks), " to ", store_.purpose);
      if (verdict == Patience::Verdict::give_up) throw TimeoutError(text, ranks);
      warnings_.print(text);
    }
    if (options_.check_interrupt) options_.check_interrupt();
    std::this_thread::sleep_for(
        std::clamp<Seconds>(patience.waited(now) / 8, kShortestPause, kTick));
  }
}

std::vector<std::string> StoreExchange::gather(const std::string& own) {
  const std::string round = random_hex();
  store_.set(kRoundKey, round);
  std::vector<Rank> late(size_ - 1);
  std::iota(late.begin(), late.end(), 1);
  const auto request_of = [&](Rank rank) {
    return store_.find(key_in(round, std::to_string(rank))).value_or("");
  };
  const auto has_asked = [&](Rank rank) { return !request_of(rank).empty(); };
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
    const std::string request = request_of(rank);
    const size_t space = request.find(' ');
    if (space == std::string::npos) throw Error(concat("the store has lost rank ", rank, "'s key"));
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
