#pragma once

#include <concepts>
#include <type_traits>

#include "plait/types.h"

// Distinct integer types for a process's rank in the job (ProcessId) and its index in a group
// (MemberIndex). The public API calls both a Rank; inside Plait the compiler refuses one where the
// other is meant. Each is a plain value that converts to and from an integer. Lists hold plain
// Ranks.

namespace plait {

template <typename Kind>
class Id {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  constexpr Id(Rank value = 0) : value_(value) {}
  constexpr operator Rank() const { return value_; }
  // NOLINTEND(google-explicit-constructor)
  template <typename Other>
  Id(Id<Other>) = delete;

  constexpr Id& operator++() {
    ++value_;
    return *this;
  }

 private:
  Rank value_;
};

template <typename A, typename B>
  requires(!std::same_as<A, B>)
bool operator==(Id<A>, Id<B>) = delete;

// A process of the job: its rank in the world, the group of all processes.
using ProcessId = Id<struct ProcessKind>;
// A process's position in one group.
using MemberIndex = Id<struct MemberKind>;

}  // namespace plait

// Lets the algorithms of <ranges> look an id up in a list of Ranks.
template <typename Kind>
struct std::common_type<plait::Id<Kind>, plait::Rank> : std::type_identity<plait::Rank> {};
template <typename Kind>
struct std::common_type<plait::Rank, plait::Id<Kind>> : std::type_identity<plait::Rank> {};
