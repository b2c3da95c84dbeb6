#pragma once

#include <functional>
#include <string>
#include <vector>

#include "plait/context.h"
#include "runtime/settings.h"

namespace plait {

// The numbers in a text such as "3 1 2", up to the first word that is not a number.
std::vector<Rank> parse_ranks(const std::string& text);

// One round trip through the program's KeyValueStore, before the job has formed: every rank sends
// rank 0 a text, and all get the same answer. It blocks, has no lock, and is for one thread.
//
// A store may hold whatever earlier groups and killed attempts left under the same prefix, and
// the ranks share no attempt number. So each side proves that it belongs to this attempt:
//   1. rank 0 sets "round" to a unique text R;
//   2. rank r sets "R/r" to a unique text U followed by r's own text, again for each new R;
//   3. rank 0 sets "U" to the answer.
// While rank 0 waits it lists the late ranks under "R/late", so that the others name those too.
class StoreExchange {
 public:
  // Borrows `options` and `settings`. Throws ArgumentError unless `options` has a rank, a size and
  // a store.
  StoreExchange(const ContextOptions& options, const Settings& settings);

  // Rank 0 first gathers the texts of all ranks, in rank order, and then answers them. The answer
  // must not be empty.
  std::vector<std::string> gather(const std::string& own);
  void answer(const std::string& text) const;
  // Any other rank sends its text and gets the answer.
  std::string ask(const std::string& own);

 private:
  void poll_until(const std::function<bool()>& done,
                  const std::function<std::vector<Rank>()>& late);
  std::vector<Rank> late_in(const std::string& round) const;

  const ContextOptions& options_;
  const Settings& settings_;
  const KeyValueStore& store_;
  const Rank rank_;
  const int size_;
  std::vector<std::string> answer_keys_;  // Each rank's "U".
};

}  // namespace plait
