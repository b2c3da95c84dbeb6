#pragma once

#include <cstdint>
#include <cstdlib>
#include <sstream>
#include <utility>
#include <vector>

namespace plait::sim {

// The numbers in a variable such as "2,2,3" or "0-1000".
inline std::vector<int64_t> numbers_in(const char* variable) {
  const char* const value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): one thread.
  std::istringstream text(value != nullptr ? value : "");
  std::vector<int64_t> numbers;
  for (int64_t number = 0; text >> number; text.ignore()) numbers.push_back(number);
  return numbers;
}

// Whether PLAIT_LONG_TESTS asks for the tests that take minutes.
inline bool wants_long_tests() {
  return std::getenv("PLAIT_LONG_TESTS") != nullptr;  // NOLINT(concurrency-mt-unsafe): one thread.
}

// The first and the last seed of PLAIT_SIM_SEEDS, or else of the first `count`.
inline std::pair<int64_t, int64_t> seed_range(int count) {
  const std::vector<int64_t> range = numbers_in("PLAIT_SIM_SEEDS");
  if (range.empty()) return {0, count - 1};
  return {range.front(), range.back()};
}

}  // namespace plait::sim
