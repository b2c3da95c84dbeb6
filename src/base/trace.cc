#include "base/trace.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <new>
#include <utility>

#include "base/text.h"

namespace plait {
namespace {

const std::string& thread_track() {
  thread_local const std::string track = [] {
    std::array<char, 16> name{};
    ::pthread_getname_np(::pthread_self(), name.data(), name.size());
    return concat(name.data(), ' ', ::gettid());
  }();
  return track;
}

std::string to_microseconds(Duration duration) {
  const int64_t nanoseconds = std::chrono::nanoseconds(duration).count();
  return std::to_string(nanoseconds / 1000) + '.' +
         std::to_string(1000 + nanoseconds % 1000).substr(1);
}

std::string metadata(std::string_view kind, Rank rank, size_t track, std::string_view name) {
  return concat(R"({"ph":"M","name":")", kind, R"(","pid":)", rank, R"(,"tid":)", track,
                R"(,"args":{"name":)", json_text(name), "}},\n");
}

}  // namespace

void Trace::record(const char* category, std::string_view name, Time start, Time end,
                   std::string_view detail, std::string_view track, uint64_t owner) noexcept {
  if (!on()) return;
  try {
    const ScopedLock lock(mutex_);
    const size_t index = recorded_ % capacity_;
    if (events_.size() == index) events_.emplace_back();
    Event& event = events_[index];
    event.category = category;
    event.name = shorten(name, kMaxTextBytes);
    event.detail = shorten(detail, kMaxTextBytes);
    event.track = track.empty() ? thread_track() : shorten(track, kMaxTextBytes);
    event.owner = owner;
    event.start = start;
    event.end = end;
    ++recorded_;
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next span takes its place.
  }
}

Trace::Layout Trace::take() {
  const ScopedLock lock(mutex_);
  const uint64_t recorded = std::exchange(recorded_, 0);
  events_.resize(std::min<uint64_t>(recorded, events_.size()));
  const uint64_t dropped = recorded - events_.size();
  return {std::exchange(events_, {}), dropped};
}

Trace::Layout::Layout(std::vector<Event> events, uint64_t dropped)
    : events_(std::move(events)), dropped_(dropped) {
  // A span comes before those inside it.
  std::ranges::sort(events_, [](const Event& a, const Event& b) {
    return a.start != b.start ? a.start < b.start : a.end > b.end;
  });
  struct Track {
    size_t number;
    std::vector<Time> open_until;  // The ends of the spans that are open, innermost last.
  };
  std::map<std::pair<std::string_view, uint64_t>, std::vector<Track>> tracks;
  for (const Event& event : events_) {
    std::vector<Track>& candidates = tracks[{event.track, event.owner}];
    auto track = candidates.begin();
    for (; track != candidates.end(); ++track) {
      std::vector<Time>& open = track->open_until;
      while (!open.empty() && open.back() <= event.start) open.pop_back();
      if (open.empty() || event.end <= open.back()) break;
    }
    if (track == candidates.end()) {
      track = candidates.insert(track, {track_names_.size(), {}});
      track_names_.push_back(event.track);
    }
    track->open_until.push_back(event.end);
    track_of_event_.push_back(track->number);
  }
}

std::string Trace::Layout::names_json(Rank rank, std::string_view process_name,
                                      uint64_t first_track) const {
  std::string json =
      metadata("process_name", rank, 0,
               concat(process_name,
                      dropped_ == 0 ? "" : concat(", without its first ", dropped_, " events")));
  for (size_t track = 0; track < track_names_.size(); ++track) {
    json += metadata("thread_name", rank, first_track + track, track_names_[track]);
  }
  return json;
}

std::string Trace::Layout::spans_json(Rank rank, uint64_t first_track) const {
  // Hosts share only the wall clock.
  const Duration to_wall = std::chrono::system_clock::now().time_since_epoch() -
                           std::chrono::steady_clock::now().time_since_epoch();
  std::string json;
  for (size_t index = 0; index < events_.size(); ++index) {
    const Event& event = events_[index];
    json += concat(R"({"ph":"X","cat":")", event.category, R"(","name":)", json_text(event.name),
                   R"(,"pid":)", rank, R"(,"tid":)", first_track + track_of_event_[index],
                   R"(,"ts":)", to_microseconds(event.start.time_since_epoch() + to_wall),
                   R"(,"dur":)", to_microseconds(event.end - event.start), R"(,"args":{"detail":)",
                   json_text(event.detail), "}},\n");
  }
  return json;
}

}  // namespace plait
