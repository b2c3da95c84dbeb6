#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "plait/mutex.h"

namespace plait {

// Records one rank's timeline for PLAIT_TRACE. It keeps the latest events in a ring buffer of fixed
// capacity. Safe on any thread: `mutex_` guards the events.
class Trace {
 public:
  static constexpr size_t kMaxTextBytes = 96;

  struct Event {
    const char* category;
    std::string name;
    std::string detail;
    std::string track;
    uint64_t owner;
    Time start;
    Time end;
  };

  // With a capacity of zero it is off.
  explicit Trace(size_t capacity = 0) : capacity_(capacity) {}

  bool on() const { return capacity_ != 0; }

  // Records a span on the named `track` (a row in the viewer), or by default on the calling
  // thread's. Tracks of one name are kept apart by their `owner`, such as a group's id. `category`
  // must be a literal. Texts are cut to kMaxTextBytes. Without memory the span is dropped.
  void record(const char* category, std::string_view name, Time start, Time end,
              std::string_view detail = {}, std::string_view track = {},
              uint64_t owner = 0) noexcept;

  // The events, laid out on tracks for Chrome's trace format. Viewers need the spans of a track to
  // nest, so one that would overlap another goes to a further track of the same name.
  class Layout;
  // Removes the events from the trace and returns them, together with `more`.
  Layout take(std::vector<Event> more = {});
  // Returns at most the `latest` events, together with `more`, and leaves the trace as it is.
  Layout copy(size_t latest, std::vector<Event> more = {});

 private:
  const size_t capacity_;
  Mutex mutex_;
  std::vector<Event> events_ PLAIT_GUARDED_BY(mutex_);
  uint64_t recorded_ PLAIT_GUARDED_BY(mutex_) = 0;
};

// Immutable. names_json() names the process and its tracks, and spans_json() lists the events. Both
// return a sequence of JSON objects, each followed by ",\n", and number the tracks from
// `first_track`.
class Trace::Layout {
 public:
  std::string names_json(Rank rank, std::string_view process_name, uint64_t first_track) const;
  std::string spans_json(Rank rank, uint64_t first_track) const;

 private:
  friend class Trace;
  Layout(std::vector<Event> events, uint64_t dropped);

  std::vector<Event> events_;
  uint64_t dropped_;  // How many older events it lacks.
  std::vector<size_t> track_of_event_;
  std::vector<std::string> track_names_;
};

// Records its own lifetime as a span on the calling thread's track. Costs one branch while the
// trace is off.
class TraceSpan {
 public:
  // Borrows `name`. `trace` may be null.
  TraceSpan(Trace* trace, const char* category, std::string_view name)
      : trace_(trace != nullptr && trace->on() ? trace : nullptr),
        category_(category),
        name_(name),
        start_(trace_ != nullptr ? std::chrono::steady_clock::now() : Time()) {}
  TraceSpan(const TraceSpan&) = delete;
  TraceSpan& operator=(const TraceSpan&) = delete;
  ~TraceSpan() {
    if (trace_ != nullptr) {
      trace_->record(category_, name_, start_, std::chrono::steady_clock::now(), detail_);
    }
  }

  // `if (span) span.set_detail(str_format("{} rows", rows));`
  explicit operator bool() const { return trace_ != nullptr; }
  void set_detail(std::string detail) { detail_ = std::move(detail); }

 private:
  Trace* const trace_;
  const char* const category_;
  const std::string_view name_;
  const Time start_;
  std::string detail_;
};

}  // namespace plait
