// Records a rank's spans in a ring buffer under `mutex_`, and writes them as JSON in Chrome's trace
// format. A track is a row in the viewer. A Layout owns the events that it took, and needs no lock.

#include "base/trace.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <new>
#include <utility>

#include "base/json.h"
#include "base/text.h"

namespace plait {
namespace {

const std::string& thread_track() {
  thread_local const std::string track = [] {
    std::array<char, 16> name{};
    ::pthread_getname_np(::pthread_self(), name.data(), name.size());
    return str_format("{} {}", name.data(), ::gettid());
  }();
  return track;
}

// Whole microseconds and the fraction are converted apart, so that a wall-clock time is rounded
// only once.
double to_microseconds(Duration duration) {
  const auto whole = std::chrono::floor<std::chrono::microseconds>(duration);
  return static_cast<double>(whole.count()) +
         std::chrono::duration<double, std::micro>(duration - whole).count();
}

// The event that names a process or a track.
std::string name_event(std::string_view kind, Rank rank, size_t track, std::string_view name) {
  return str_format(R"({{"ph":"M","name":"{}","pid":{},"tid":{},"args":{{"name":{}}}}})", kind,
                    rank, track, json_string(name)) +
         ",\n";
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

Trace::Layout Trace::take(std::vector<Event> more) {
  ScopedLock lock(mutex_);
  const uint64_t recorded = std::exchange(recorded_, 0);
  events_.resize(std::min<uint64_t>(recorded, events_.size()));
  const uint64_t dropped = recorded - events_.size();
  std::vector<Event> events = std::exchange(events_, {});
  lock.unlock();
  std::ranges::move(more, std::back_inserter(events));
  return {std::move(events), dropped};
}

Trace::Layout Trace::copy(size_t latest, std::vector<Event> more) {
  ScopedLock lock(mutex_);
  const auto count = std::min<uint64_t>({latest, capacity_, recorded_});
  const uint64_t dropped = recorded_ - count;
  more.reserve(more.size() + count);
  for (uint64_t number = dropped; number < recorded_; ++number) {
    more.push_back(events_[number % capacity_]);
  }
  lock.unlock();
  return {std::move(more), dropped};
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
  // Put each span on the first track of its name where it nests in, or follows, the others.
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
  const std::string note =
      dropped_ == 0 ? "" : str_format(", without its first {} events", dropped_);
  std::string json =
      name_event("process_name", rank, /*track=*/0, std::string(process_name) + note);
  for (size_t track = 0; track < track_names_.size(); ++track) {
    json += name_event("thread_name", rank, first_track + track, track_names_[track]);
  }
  return json;
}

std::string Trace::Layout::spans_json(Rank rank, uint64_t first_track) const {
  // Spans are timed by the steady clock, but only the wall clock is comparable between hosts.
  const Duration to_wall = std::chrono::system_clock::now().time_since_epoch() -
                           std::chrono::steady_clock::now().time_since_epoch();
  std::string json;
  for (size_t index = 0; index < events_.size(); ++index) {
    const Event& event = events_[index];
    json += str_format(R"({{"ph":"X","cat":"{}","name":{},"pid":{},"tid":{},"ts":{},"dur":{},)"
                       R"("args":{{"detail":{}}}}})"
                       ",\n",
                       event.category, json_string(event.name), rank,
                       first_track + track_of_event_[index],
                       to_microseconds(event.start.time_since_epoch() + to_wall),
                       to_microseconds(event.end - event.start), json_string(event.detail));
  }
  return json;
}

}  // namespace plait
