// The chains of cases.h on Taskflow.

#include <taskflow/taskflow.hpp>

#include "cases.h"

int main() {
  using cases::Chains;
  tf::Executor executor(cases::kThreads);
  Chains chains;
  const double seconds = cases::seconds_per_call(1, [&] {
    std::array<tf::AsyncTask, Chains::kChains> last;
    for (size_t i = 0; i < Chains::kTasks; ++i) {
      const auto count = [counter = &chains.counters[i % Chains::kChains]] { ++counter->count; };
      tf::AsyncTask& before = last[i % Chains::kChains];
      before = before.empty() ? executor.silent_dependent_async(count)
                              : executor.silent_dependent_async(count, before);
    }
    executor.wait_for_all();
    chains.check();
  });
  cases::print(seconds / Chains::kTasks);
}
