#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/pending_operations.h"
#include "plait/context.h"

namespace plait {

// Through a KeyValueStore, every rank sends rank 0 a text and all get the same answer.
//
// A store may hold whatever earlier groups and killed attempts left under the same prefix, and
// ranks have no count of those in common. So each side proves that it is of this attempt:
//   1. rank 0 sets "round" to a unique text R;
//   2. rank r sets "R/r" to a unique text U and its own, again for each new R that it sees;
//   3. rank 0 sets "U" to the answer.
// While rank 0 waits it lists the late ranks under "R/late", so that the others name those too.
class StoreExchange {
 public:
  // Borrows `options`, which must have a rank, a size and a store.
  StoreExchange(const ContextOptions& options, Seconds timeout, WarningPolicy warnings);

  // On rank 0: the texts of all ranks, and then the answer.
  std::vector<std::string> gather(const std::string& own);
  void answer(const std::string& text) const;
  // On the others.
  std::string ask(const std::string& own);

 private:
  using Late = std::function<std::vector<Rank>()>;

  void poll_until(const std::function<bool()>& done, const Late& late);
  std::vector<Rank> late_in(const std::string& round) const;

  const ContextOptions& options_;
  const KeyValueStore& store_;
  const Rank rank_;
  const int size_;
  const Seconds timeout_;
  const WarningPolicy warnings_;
  std::vector<std::string> answer_keys_;
};

}  // namespace plait
