#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "collective/call.h"

namespace plait {

// The comparison of some members' calls. Adding summaries, in any order, compares more members. A
// plain value that lies in shared memory and travels between hosts.
struct CallSummary {
  using RoundTrip = std::chrono::duration<uint16_t, std::ratio<1, 10'000>>;

  static CallSummary of(const Fingerprint& fingerprint, const Extent& extent) {
    return {fingerprint, /*differs=*/fingerprint.refused, /*round_trip=*/{}, extent};
  }

  void add(const CallSummary& other) {
    const bool counts_differ =
        extent.count != other.extent.count && !has_parts(fingerprint.operation);
    if (other.differs != 0 || fingerprint != other.fingerprint || counts_differ) differs = 1;
    round_trip = std::max(round_trip, other.round_trip);
    extent = {std::max(extent.count, other.extent.count), extent.balance + other.extent.balance};
  }
  // For the summary of all members.
  bool agreed() const { return differs == 0 && extent.balance == 0; }

  Fingerprint fingerprint;
  uint16_t differs;      // 0 or 1.
  RoundTrip round_trip;  // The longest between hosts that these members know of.
  Extent extent;         // The largest count, and the sum of the balances.
};

}  // namespace plait
