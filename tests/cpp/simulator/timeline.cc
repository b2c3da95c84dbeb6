#include "simulator/timeline.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace plait::sim {

void Timeline::at(Time time, std::function<void()> action) {
  events_.push_back({std::max(time, now_), ++scheduled_, std::move(action)});
  std::push_heap(events_.begin(), events_.end());
}

bool Timeline::run_until(const std::function<bool()>& done, Duration limit) {
  const Time end = now_ + limit;
  while (!done()) {
    if (events_.empty() || events_.front().time > end) {
      now_ = end;
      return false;
    }
    std::pop_heap(events_.begin(), events_.end());
    const Event event = std::move(events_.back());
    events_.pop_back();
    now_ = event.time;
    event.action();
  }
  return true;
}

void Timeline::run_for(Duration duration) {
  run_until([] { return false; }, duration);
}

void Timeline::note(int process, std::string_view what, std::initializer_list<uint64_t> numbers) {
  digest_ = hash_mix(hash_mix(digest_ + now_.time_since_epoch().count(), process), hash_text(what));
  for (const uint64_t number : numbers) digest_ = hash_mix(digest_, number);

  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing here changes the environment.
  static const bool printing = std::getenv("PLAIT_SIM_LOG") != nullptr;
  if (!printing) return;
  std::string line(what);
  for (const uint64_t number : numbers) line += str_format(" {}", number);
  std::fprintf(stderr, "%.9f  %3d  %s\n", Seconds(now_.time_since_epoch()).count(), process,
               line.c_str());
}

}  // namespace plait::sim
