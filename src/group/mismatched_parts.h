#pragma once

#include <cstdint>
#include <string>

#include "base/text.h"

namespace plait {

// Words, for a MismatchError, the parts of a call whose sender and receiver differ in size. It
// lists the first few and counts the rest. A plain value, for one thread.
class MismatchedParts {
 public:
  static constexpr size_t kListed = 4;

  // Notes the part from rank `from` to rank `to`, unless its two counts of elements are equal.
  template <typename Count>
  void compare(Rank from, Rank to, Count sent, Count expected) {
    if (sent == expected || ++count_ > kListed) return;
    text_ += str_format("\n  rank {} sends {} elements to rank {}, which expects {}", from, sent,
                        to, expected);
  }

  // A line for each part, or an empty text. `other_senders` counts the ranks that are known to send
  // such a part, but whose parts were not compared.
  std::string describe(size_t other_senders = 0) const {
    if (count_ + other_senders <= kListed) return text_;
    return str_format("{}\n  and {}{} more such parts", text_, other_senders > 0 ? "at least " : "",
                      count_ + other_senders - kListed);
  }

 private:
  std::string text_;
  size_t count_ = 0;
};

}  // namespace plait
