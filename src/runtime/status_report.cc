// Writes what `plait status` shows of a rank as JSON. The only state is the atomic pointer to the
// function that reads Python's stacks.

#include "runtime/status_report.h"

#include <algorithm>
#include <atomic>

#include "base/json.h"
#include "base/text.h"
#include "plait/stacks.h"

namespace plait {
namespace {

// These limits make a report fit in one packet.
constexpr size_t kMaxWaitsListed = 64;
constexpr size_t kMaxReportedBytes = 300;
constexpr size_t kMaxRanksListed = 256;
constexpr size_t kStackListBytes = 24 << 10;

std::atomic<detail::Stacks (*)()> stack_reader{nullptr};

// `value` as a JSON string, shortened and quoted.
std::string text(std::string_view value) { return json_string(shorten(value, kMaxReportedBytes)); }

// The same, but a long path loses its start, so that the file's name and the line remain.
std::string path_text(std::string_view path) {
  if (path.size() <= kMaxReportedBytes) return json_string(path);
  path.remove_prefix(shorten(path, path.size() - kMaxReportedBytes).size());
  return json_string("..." + std::string(path));
}

// The comma-separated items of a JSON array, which takes no more once it is full.
class JsonItems {
 public:
  explicit JsonItems(size_t max_bytes) : max_bytes_(max_bytes) {}

  bool full() const { return items_.size() >= max_bytes_; }
  void add(const std::string& item) {
    if (!full()) items_ += (items_.empty() ? "" : ",") + item;
  }
  const std::string& str() const { return items_; }

 private:
  size_t max_bytes_;
  std::string items_;
};

// `blocked_on` is the operation of PendingOperations::blocked_on(), or null.
std::string describe_wait(const PendingOperations::Entry& entry, Time now,
                          const PendingOperation* blocked_on) {
  const WaitReport& report = entry.report;
  JsonItems missing(SIZE_MAX);
  for (size_t i = 0; i < std::min(report.missing.size(), kMaxRanksListed); ++i) {
    missing.add(std::to_string(report.missing[i]));
  }
  const bool blocking = entry.operation->kind() == PendingOperation::Kind::blocking;
  return str_format(R"({{"subject":{},"group":{},"call":{},"call_site":{},"seconds":{},)"
                    R"("missing":[{}],"blocking":{},"awaited":{}}})",
                    text(report.subject), report.group ? text(*report.group) : "null",
                    text(report.call), path_text(report.call_site),
                    entry.operation->waited(now).count(), missing.str(), blocking,
                    blocking || entry.operation == blocked_on);
}

std::string describe_group(GroupCore& group, const JsonItems& calls) {
  const Channel& channel = group.channel();
  return str_format(R"({{"name":{},"size":{},"collectives":{},"error":{},"calls":[{}]}})",
                    text(channel.name()), channel.size(), group.calls().ordered.begun(),
                    channel.failure() ? text(channel.failure()->text) : "null", calls.str());
}

std::string describe_thread(const detail::ThreadStack& thread) {
  JsonItems frames(kStackListBytes);
  size_t listed = 0;
  for (; listed < thread.frames.size() && !frames.full(); ++listed) {
    const detail::StackFrame& frame = thread.frames[listed];
    frames.add(str_format(R"({{"file":{},"line":{},"function":{}}})", path_text(frame.file),
                          frame.line, text(frame.function)));
  }
  return str_format(R"({{"name":{},"frames":[{}],"omitted":{}}})", text(thread.name), frames.str(),
                    thread.frames.size() - listed);
}

}  // namespace

std::string status_report(Loop& loop, const ProtocolStack* stack, size_t list_bytes) {
  const Time now = loop.now();
  const std::vector<PendingOperations::Entry> entries = loop.pending().list(kMaxWaitsListed);
  const std::optional<PendingOperations::Entry> blocker = loop.pending().blocked_on();
  const PendingOperation* const blocked_on = blocker ? blocker->operation : nullptr;
  JsonItems waits(list_bytes);
  for (const auto& entry : entries) waits.add(describe_wait(entry, now, blocked_on));
  if (stack == nullptr) return str_format(R"({{"waits":[{}]}})", waits.str());

  // Groups that wait or have failed come first, in case not all groups fit.
  JsonItems notable(list_bytes);
  JsonItems quiet(list_bytes);
  uint64_t collectives = stack->guarded_collectives();
  for (const auto& group : stack->open_groups()) {
    JsonItems calls(list_bytes);
    for (const auto& entry : entries) {
      if (group->owns(*entry.operation)) calls.add(describe_wait(entry, now, blocked_on));
    }
    const bool is_notable = !calls.str().empty() || group->channel().failure();
    (is_notable ? notable : quiet).add(describe_group(*group, calls));
    collectives += group->calls().ordered.begun();
  }
  if (!quiet.str().empty()) notable.add(quiet.str());
  return str_format(R"({{"host":{},"role":{},"collectives":{},"waits":[{}],"groups":[{}]}})",
                    text(stack->messenger().roster().self().host_name), text(stack->role()),
                    collectives, waits.str(), notable.str());
}

void detail::set_stack_reader(Stacks (*read)()) { stack_reader.store(read); }

std::string stacks_report() {
  const auto read = stack_reader.load();
  const detail::Stacks stacks =
      read != nullptr ? read() : detail::Stacks{.note = "A C++ program has no Python stack."};
  JsonItems threads(kStackListBytes);
  for (const detail::ThreadStack& thread : stacks.threads) threads.add(describe_thread(thread));
  return str_format(R"({{"note":{},"threads":[{}]}})", text(stacks.note), threads.str());
}

}  // namespace plait
