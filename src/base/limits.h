#pragma once

// Constants that bound the size of a job. No state.

namespace plait {

// The most ranks in a job. A list of them all must fit in one message.
inline constexpr int kMaxRanks = 16384;

}  // namespace plait
