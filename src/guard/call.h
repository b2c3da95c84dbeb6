#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/ids.h"
#include "guard/messages.h"

// What follows from one member's Call: what is compared, what it depends on, and its text. No
// state.

namespace plait::guard {

inline bool is_transfer(Operation operation) { return operation >= Operation::send; }
inline bool has_parts(Operation operation) {
  return operation >= Operation::all_gather && operation <= Operation::all_to_all;
}

// A hash of all that the members must agree on, parts aside. A send has that of its receive.
uint64_t shape_of(const Call& call);
Needs needs_of(const Call& call, MemberIndex self);
// The count for each of `size` members.
std::vector<int64_t> list_parts(const Parts& parts, size_t size);

// Compares the parts of n members with one number from each. The part from member i to member j
// counts as its size times a random key of i times another of j. Each member adds what it sends and
// subtracts what it expects, so the members' balances sum to zero unless a part differs. Equal
// parts take constant time. Immutable.
class PartKeys {
 public:
  explicit PartKeys(size_t size);
  uint64_t balance(const Call& call, MemberIndex self) const;

 private:
  struct Keys {
    std::vector<uint64_t> by_member;
    uint64_t sum = 0;

    uint64_t weigh(const Parts& parts) const;
  };

  Keys senders_;
  Keys receivers_;
};

// "broadcast(float32[8], root 2)". It names ranks of the job, which `members` lists.
std::string describe(const Call& call, std::span<const Rank> members);
// 'group "dp" (ranks 0-3)'.
std::string describe_group(std::string_view name, std::vector<Rank> members);

}  // namespace plait::guard
