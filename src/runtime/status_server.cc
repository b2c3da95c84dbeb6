// Answers `plait status` with a JSON report of this rank's waits and groups. It runs on the loop's
// thread, under the event loop's lock, and keeps nothing between reports.

#include "runtime/status_server.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "base/hash.h"
#include "base/json.h"
#include "base/text.h"
#include "transport/shm/unix_socket.h"

namespace plait {
namespace {

// These limits make a report fit in one packet.
constexpr size_t kMaxListBytes = 50 << 10;
constexpr size_t kMaxWaitsListed = 64;
constexpr size_t kMaxReportedBytes = 300;
constexpr size_t kMaxRanksListed = 256;

// `value` as a JSON string, shortened and quoted.
std::string text(std::string_view value) { return json_string(shorten(value, kMaxReportedBytes)); }

// Appends to the comma-separated items of a JSON array, unless that is full.
void add_item(std::string& items, const std::string& item) {
  if (items.size() < kMaxListBytes) items += (items.empty() ? "" : ",") + item;
}

std::string describe_wait(const PendingOperations::Entry& entry, Time now) {
  const WaitReport& report = entry.report;
  std::string missing;
  for (size_t i = 0; i < std::min(report.missing.size(), kMaxRanksListed); ++i) {
    add_item(missing, std::to_string(report.missing[i]));
  }
  return str_format(
      R"({{"subject":{},"group":{},"call":{},"seconds":{},"missing":[{}],"blocking":{}}})",
      text(report.subject), report.group ? text(*report.group) : "null", text(report.call),
      entry.operation->waited(now).count(), missing,
      entry.operation->kind() == PendingOperation::Kind::blocking);
}

std::string describe_group(GroupCore& group, const std::string& calls) {
  const Channel& channel = group.channel();
  return str_format(R"({{"name":{},"size":{},"collectives":{},"error":{},"calls":[{}]}})",
                    text(channel.name()), channel.size(), group.calls().ordered.begun(),
                    channel.failure() ? text(channel.failure()->text) : "null", calls);
}

std::string describe_rank(Loop& loop, const ProtocolStack* stack) {
  const Time now = loop.now();
  const std::vector<PendingOperations::Entry> entries = loop.pending().list(kMaxWaitsListed);
  std::string waits;
  for (const auto& entry : entries) add_item(waits, describe_wait(entry, now));
  if (stack == nullptr) return str_format(R"({{"waits":[{}]}})", waits);

  // Groups that wait or have failed come first, in case not all groups fit.
  std::string notable;
  std::string quiet;
  uint64_t collectives = 0;
  for (const auto& group : stack->open_groups()) {
    std::string calls;
    for (const auto& entry : entries) {
      if (group->owns(*entry.operation)) add_item(calls, describe_wait(entry, now));
    }
    const bool is_notable = !calls.empty() || group->channel().failure();
    add_item(is_notable ? notable : quiet, describe_group(*group, calls));
    collectives += group->calls().ordered.begun();
  }
  if (!quiet.empty()) add_item(notable, quiet);
  return str_format(R"({{"host":{},"role":{},"collectives":{},"waits":[{}],"groups":[{}]}})",
                    text(stack->messenger().roster().self().host_name), text(stack->role()),
                    collectives, waits, notable);
}

}  // namespace

StatusServer::StatusServer(Poller& poller, Loop& loop, ProcessId rank, int size,
                           const ProtocolStack* stack)
    : poller_(poller) {
  const Process* const leader = stack != nullptr ? &stack->messenger().roster()[0] : nullptr;
  const uint64_t job = leader != nullptr ? hash_mix(hash_text(leader->address), leader->pid)
                                         : hash_mix(::getppid(), size);
  // The socket's name says enough to list a rank that is stopped, and so cannot answer.
  listener_ = listen_unix(str_format("plait-status-{}-{}-{}", to_hex(job), rank, size));
  if (!listener_) return;
  poller_.watch_listener(listener_, [this, &loop, stack] {
    while (const Fd client = accept_unix(listener_)) {
      const std::string json = describe_rank(loop, stack);
      ::send(client.get(), json.data(), json.size(), MSG_NOSIGNAL);
    }
  });
}

}  // namespace plait
