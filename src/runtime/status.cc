#include "runtime/status.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "base/hash.h"
#include "base/text.h"
#include "transport/shm/unix_socket.h"

namespace plait {
namespace {

// So that a report fits in a packet.
constexpr size_t kMaxListBytes = 50 << 10;
constexpr size_t kMaxWaitsListed = 64;
constexpr size_t kMaxReportedBytes = 300;
constexpr size_t kMaxRanksListed = 256;

std::string text(std::string_view value) { return json_text(shorten(value, kMaxReportedBytes)); }

std::string json_list(std::span<const Rank> ranks) {
  std::string json;
  for (const Rank rank : ranks.first(std::min(ranks.size(), kMaxRanksListed))) {
    json += concat(json.empty() ? "" : ",", rank);
  }
  return concat('[', json, ']');
}

// Adds to the inside of a JSON list, unless that is full.
void add_item(std::string& list, const std::string& item) {
  if (list.size() < kMaxListBytes) list += (list.empty() ? "" : ",") + item;
}

std::string describe_wait(const PendingOperations::Entry& entry, Time now) {
  const WaitReport& report = entry.report;
  const bool blocking = entry.operation->kind() == PendingOperation::Kind::blocking;
  return concat(R"({"subject":)", text(report.subject), R"(,"group":)",
                report.group ? text(*report.group) : "null", R"(,"call":)", text(report.call),
                R"(,"seconds":)", entry.operation->waited(now).count(), R"(,"missing":)",
                json_list(report.missing), R"(,"blocking":)", blocking ? "true" : "false", '}');
}

std::string describe_group(GroupCore& group, const std::string& calls) {
  const Channel& channel = group.channel();
  return concat(R"({"name":)", text(channel.name()), R"(,"size":)", channel.size(),
                R"(,"collectives":)", group.collectives_begun(), R"(,"error":)",
                channel.failure() ? text(channel.failure()->text) : "null", R"(,"calls":[)", calls,
                "]}");
}

// If not all groups fit, those that wait or have failed do.
std::string describe_groups(const std::vector<std::shared_ptr<GroupCore>>& groups,
                            const std::vector<PendingOperations::Entry>& waits, Time now) {
  std::string notable;
  std::string quiet;
  for (const auto& group : groups) {
    std::string calls;
    for (const auto& wait : waits) {
      if (group->owns(*wait.operation)) add_item(calls, describe_wait(wait, now));
    }
    const bool is_notable = !calls.empty() || group->channel().failure();
    add_item(is_notable ? notable : quiet, describe_group(*group, calls));
  }
  if (!quiet.empty()) add_item(notable, quiet);
  return notable;
}

}  // namespace

StatusDesk::StatusDesk(Poller& poller, Loop& loop, const Launch& launch)
    : poller_(poller), loop_(loop), node_(nullptr) {
  listen(hash_mix(::getppid(), launch.size), launch.rank, launch.size);
}

StatusDesk::StatusDesk(Poller& poller, Loop& loop, Node& node)
    : poller_(poller), loop_(loop), node_(&node) {
  const Messenger& messenger = node.messenger();
  const Process& leader = messenger.roster()[0];
  listen(hash_mix(hash_text(leader.address), leader.pid), messenger.rank(), leader.world_size);
}

// The name holds what is known of a rank that is stopped, and so cannot answer.
void StatusDesk::listen(uint64_t job, Rank rank, int size) {
  listener_ = listen_unix(concat("plait-status-", to_hex(job), '-', rank, '-', size));
  if (listener_) poller_.watch_listener(listener_, [this] { answer_all(); });
}

void StatusDesk::answer_all() {
  while (const Fd visitor = accept_unix(listener_)) {
    const std::string json = report();
    ::send(visitor.get(), json.data(), json.size(), MSG_NOSIGNAL);
  }
}

std::string StatusDesk::report() const {
  const Time now = loop_.now();
  const std::vector<PendingOperations::Entry> entries = loop_.pending().list(kMaxWaitsListed);
  std::string waits;
  for (const auto& entry : entries) add_item(waits, describe_wait(entry, now));
  if (node_ == nullptr) return concat(R"({"waits":[)", waits, "]}");
  const Messenger& messenger = node_->messenger();
  uint64_t collectives = 0;
  for (const auto& group : node_->open_groups()) collectives += group->collectives_begun();
  return concat(R"({"host":)", text(messenger.roster()[messenger.rank()].host), R"(,"role":)",
                text(node_->role()), R"(,"collectives":)", collectives, R"(,"waits":[)", waits,
                R"(],"groups":[)", describe_groups(node_->open_groups(), entries, now), "]}");
}

}  // namespace plait
