// Groups ranks by the text that each of them gave, and lists the groups for a MismatchError. A
// Variants is a plain value, for one thread.

#include "base/variants.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace plait {

void Variants::add(Rank rank, std::string text, uint64_t category) {
  constexpr size_t kListed = 16;
  auto variant = std::ranges::find(variants_, text, &Variant::text);
  if (variant == variants_.end()) {
    const bool new_category = std::ranges::count(variants_, category, &Variant::category) == 0;
    if (variants_.size() >= (new_category ? 2 : 1) * kListed) {
      ++unlisted_ranks_;
      return;
    }
    variant = variants_.insert(variant, {std::move(text), category});
  }
  variant->ranks.push_back(rank);
}

std::string Variants::describe(std::string_view plural) const {
  std::string text;
  for (const Variant& variant : variants_) {
    text += str_format("\n  {}: {}", describe_ranks(variant.ranks), variant.text);
  }
  if (unlisted_ranks_ > 0)
    text += str_format("\n  other {} on {} more ranks", plural, unlisted_ranks_);
  return text;
}

}  // namespace plait
