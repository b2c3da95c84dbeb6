#pragma once

#include <vector>

#include "simulator/call_checker.h"

namespace plait::sim {

// Calls for a group of `size` that may all be pending at once.
std::vector<CallPlan> draw_calls(Random& random, int size);

// Shuffles one member's order of submission. Calls that are matched by their order (those without
// a key, with one key, or with one tag) keep it among themselves.
void reorder(std::vector<CallPlan>& calls, Random& random);

}  // namespace plait::sim
