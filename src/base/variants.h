#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "plait/types.h"

namespace plait {

// Groups ranks by what each of them said, to decide whether they agree and to word the
// MismatchError if they do not. A plain value, for one thread.
class Variants {
 public:
  // Only the first 16 different texts are kept, which bounds the message and the memory. Another 16
  // are kept if their `category` is new, so that an outlier is not lost among similar texts.
  void add(Rank rank, std::string text, uint64_t category = 0);

  bool agree() const { return variants_.size() <= 1; }

  // "\n  ranks 0-2: text" for each variant, in the order of first appearance. `plural` names the
  // texts in the last line, which counts the ranks whose texts were not kept.
  std::string describe(std::string_view plural = "values") const;

 private:
  struct Variant {
    std::string text;
    uint64_t category;
    std::vector<Rank> ranks = {};
  };

  std::vector<Variant> variants_;
  size_t unlisted_ranks_ = 0;
};

}  // namespace plait
