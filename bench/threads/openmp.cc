// The fork-join case of cases.h on OpenMP.

#include <omp.h>

#include "cases.h"

int main() {
  cases::ForkJoin work;
  cases::print(cases::seconds_per_call(cases::ForkJoin::kCalls, [&] {
#pragma omp parallel num_threads(cases::kThreads)
    work.task(omp_get_thread_num());
  }));
}
