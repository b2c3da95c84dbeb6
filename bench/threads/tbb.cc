// The uneven loops of cases.h on oneTBB.

#include <oneapi/tbb/blocked_range.h>
#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/parallel_for.h>

#include <string_view>

#include "cases.h"

int main(int argc, char** argv) {
  using Range = tbb::blocked_range<size_t>;
  const tbb::global_control threads(tbb::global_control::max_allowed_parallelism, cases::kThreads);
  cases::UnevenLoop loop(argc > 1 && std::string_view(argv[1]) == "rising");
  cases::print(cases::seconds_per_call(cases::UnevenLoop::kCalls, [&] {
    tbb::parallel_for(Range(0, cases::UnevenLoop::kItems),
                      [&](const Range& range) { loop.run_range(range.begin(), range.end()); });
  }));
}
