// Records a running collective in the trace: one span for the call, and one for each wait for other
// members. All state is in the wrapping coroutine, which one thread at a time polls. The Trace has
// its own lock.

#include "group/collective_trace.h"

#include <new>

#include "base/text.h"

namespace plait {
namespace {

// Shorter waits are the algorithm's normal pace, and are not recorded.
constexpr Duration kShortestWait = std::chrono::microseconds(20);

// Records its lifetime as it is destroyed. So a call that is cut short is recorded too, when its
// coroutine is destroyed.
struct Span {
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  explicit Span(std::function<void(Time, Time)> on_end) : record(std::move(on_end)) {}
  ~Span() {
    try {
      record(start, std::chrono::steady_clock::now());
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the span is dropped.
    }
  }

  const std::function<void(Time, Time)> record;
  const Time start = std::chrono::steady_clock::now();
};

}  // namespace

CollectiveRoutine with_trace(CollectiveRoutine run, Trace& trace, std::string track,
                             const Channel& channel, const CollectiveContext& context,
                             const Call& call, std::string subject) {
  const auto owner = static_cast<uint64_t>(channel.id());
  const Span whole([&](Time start, Time end) {
    trace.record("collective", name(call.operation), start, end,
                 str_format("{}, {} bytes, {}", call.describe(), call.size_bytes(), subject), track,
                 owner);
  });
  while (!run.done()) {
    std::vector<Rank> last_awaited;
    const Span wait([&](Time start, Time end) {
      if (last_awaited.empty() || end - start < kShortestWait) return;
      trace.record("wait", "wait for " + describe_ranks(channel.ranks_of(last_awaited)), start, end,
                   {}, track, owner);
    });
    co_await Until([&] {
      if (run.poll()) return true;
      std::vector<Rank> awaited = missing_members(context);
      if (!awaited.empty()) last_awaited = std::move(awaited);
      return false;
    });
  }
  co_return run.result();
}

}  // namespace plait
