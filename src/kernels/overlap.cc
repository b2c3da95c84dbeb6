// Decides whether strided arrays overlap each other or themselves. No state.
//
// Two elements share a byte if some choice of indices makes their addresses meet. That is one
// linear equation in bounded integers, which a pruned search solves exactly. A "finer" dimension or
// term is one with a smaller stride.

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "base/arithmetic.h"
#include "kernels/strided.h"

namespace plait {
namespace {

using Wide = __int128_t;  // Holds any sum of addresses and offsets.

// Stands for stride * i, with any i from 0 to last.
struct Term {
  int64_t stride;
  Wide last;

  Wide reach() const { return stride * last; }
};

// Decides whether some choice of the terms' indices adds up to a target.
class SumSearch {
 public:
  // `slack` is the `last` of one more term, with stride 1.
  SumSearch(std::vector<Term> terms, Wide slack) {
    std::ranges::sort(terms, {}, &Term::stride);
    std::vector<Term> merged = {{1, slack}};
    for (const Term& term : terms) {
      if (term.stride == 0) continue;
      // A finer term that fills every step of this one can stand for both.
      const auto finer = std::ranges::find_if(merged, [&](const Term& other) {
        return term.stride % other.stride == 0 && other.reach() + other.stride >= term.stride;
      });
      if (finer == merged.end()) {
        merged.push_back(term);
      } else {
        finer->last += term.stride / finer->stride * term.last;
      }
    }
    slack_ = merged.front().last;
    Wide reach = slack_;
    int64_t divisor = 0;
    for (const Term& term : std::span(merged).subspan(1)) {
      divisor = std::gcd(divisor, term.stride);
      levels_.push_back({term, reach, divisor});
      reach += term.reach();
    }
  }

  bool reaches(Wide target) const { return target >= 0 && search(levels_, target); }

 private:
  struct Level {
    Term term;
    Wide finer_reach;  // The largest sum of the finer terms and the slack.
    int64_t divisor;   // Divides this stride and all finer ones.
  };

  bool search(std::span<const Level> levels, Wide target) const {
    if (levels.empty()) return target <= slack_;
    const auto& [term, finer_reach, divisor] = levels.back();
    if (target % divisor > slack_) return false;
    for (Wide i = std::min(term.last, target / term.stride); i >= 0; --i) {
      const Wide rest = target - i * term.stride;
      if (rest > finer_reach) break;
      if (search(levels.first(levels.size() - 1), rest)) return true;
    }
    return false;
  }

  Wide slack_ = 0;
  std::vector<Level> levels_;  // The finest first.
};

// The addresses of a non-empty array's bytes: `lowest`, plus the terms, plus 0 to `slack`.
struct Footprint {
  explicit Footprint(const Array& array)
      : lowest(address_of(array.data())),
        slack((array.contiguous() ? array.size_bytes() : size_bytes(array.type())) - 1),
        highest(lowest + slack) {
    if (array.contiguous()) return;
    const std::vector<int64_t> shape = array.shape();
    const std::vector<int64_t> strides = array.strides_bytes();
    for (size_t i = 0; i < shape.size(); ++i) {
      if (shape[i] == 1) continue;
      terms.push_back({std::abs(strides[i]), shape[i] - 1});
      (strides[i] < 0 ? lowest : highest) += strides[i] * terms.back().last;
    }
  }

  Wide lowest;
  Wide slack;
  Wide highest;
  std::vector<Term> terms;
};

}  // namespace

bool overlaps_itself(const Array& array) {
  if (array.contiguous()) return false;
  Footprint footprint(array);
  std::ranges::sort(footprint.terms, {}, &Term::stride);
  // Try each dimension as the coarsest in which the two elements differ. There the second is at
  // least one step ahead; in finer ones it is ahead or behind, which doubles their range.
  std::vector<Term> differences;
  Wide finer_reach = footprint.slack;
  for (const Term& term : footprint.terms) {
    differences.push_back({term.stride, term.last - 1});
    if (term.stride <= finer_reach &&
        SumSearch(differences, 2 * footprint.slack).reaches(finer_reach - term.stride)) {
      return true;
    }
    differences.back().last = 2 * term.last;
    finer_reach += term.reach();
  }
  return false;
}

bool overlap(const Array& a, const Array& b) {
  if (a.count() == 0 || b.count() == 0) return false;
  if (a.contiguous() && b.contiguous()) {
    const auto a_start = address_of(a.data());
    const auto b_start = address_of(b.data());
    return a_start <= b_start ? b_start - a_start < a.size_bytes()
                              : a_start - b_start < b.size_bytes();
  }
  Footprint first(a);
  const Footprint second(b);
  if (first.highest < second.lowest || second.highest < first.lowest) return false;
  // Count up from the lowest byte of one and down from the highest of the other.
  first.terms.insert(first.terms.end(), second.terms.begin(), second.terms.end());
  return SumSearch(std::move(first.terms), first.slack + second.slack)
      .reaches(second.highest - first.lowest);
}

}  // namespace plait
