// Takes the trace of a rank that is still running, for `plait status --trace` and for SIGTERM. No
// state. It holds the event loop's lock only while it lists the waits.

#include "runtime/live_trace.h"

#include "base/text.h"
#include "runtime/trace_file.h"

namespace plait {
namespace {

constexpr size_t kMaxWaitsInProgress = 256;
constexpr size_t kMaxWaitTextBytes = 1024;
constexpr size_t kTracePageBytes = 100 << 10;
// The ranks of a large job share this many events equally, so that a viewer can load the copy.
constexpr size_t kEventsOfJob = 2'000'000;

}  // namespace

std::vector<Trace::Event> waits_in_progress(Loop& loop) {
  std::vector<Trace::Event> events;
  const Loop::Lock access(loop);
  if (loop.failed()) return events;  // The operations' owners may be half changed.
  const Time now = loop.now();
  for (const auto& [operation, report] : loop.pending().list(kMaxWaitsInProgress)) {
    const std::string name =
        report.missing.empty() ? "wait" : "wait for " + describe_ranks(report.missing);
    const std::string detail = report.title();
    events.push_back({.category = "wait",
                      .name = std::string(shorten(name, Trace::kMaxTextBytes)),
                      .detail = std::string(shorten(detail, kMaxWaitTextBytes)),
                      .track = "waits in progress",
                      .owner = 0,
                      .start = now - std::chrono::duration_cast<Duration>(operation->waited(now)),
                      .end = now});
  }
  return events;
}

std::string trace_process_name(ProtocolStack& stack) {
  const Loop::Lock access(stack.messenger().loop());
  return stack.messenger().roster().self().describe() + ' ' + stack.role();
}

std::vector<std::string> trace_pages(ProtocolStack& stack) {
  const Messenger& messenger = stack.messenger();
  const size_t latest = std::min(TraceFile::kEvents, kEventsOfJob / messenger.roster().size());
  const Trace::Layout layout = stack.trace().copy(latest, waits_in_progress(messenger.loop()));
  // No rank has more tracks than events, so the ranks' tracks get different numbers.
  const Rank rank = messenger.rank();
  const uint64_t first_track = 1 + rank * (latest + kMaxWaitsInProgress);
  const std::string events = layout.names_json(rank, trace_process_name(stack), first_track) +
                             layout.spans_json(rank, first_track);
  constexpr std::string_view kSeparator = ",\n";
  std::vector<std::string> pages;
  for (std::string_view rest = events; !rest.empty();) {
    pages.emplace_back(rest.substr(0, rest.rfind(kSeparator, kTracePageBytes)));
    rest.remove_prefix(pages.back().size() + kSeparator.size());
  }
  return pages;
}

}  // namespace plait
