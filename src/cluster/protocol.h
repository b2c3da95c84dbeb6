#pragma once

// The kinds of message that ranks exchange, the component that handles each, and the header that
// starts every message. docs/formats.md gives the bodies. Constants only: there is no state.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "base/limits.h"

namespace plait {

// Raise it with any change to a message, to the layout of a Workspace (a group's shared memory) or
// to an algorithm. All ranks of a job must have the same version.
inline constexpr uint32_t kProtocolVersion = 8;

inline constexpr size_t kMaxNameBytes = 1024;

// The ids of real groups are hashes. The lowest few ids are reserved for services of the whole job.
enum class GroupId : uint64_t {};
// For messages that belong to no group.
inline constexpr GroupId kNoGroup{0};
// For ClusterSync, and for the RPCs between a controller and its workers.
inline constexpr GroupId kSyncGroup{1};
inline constexpr GroupId kControllerGroup{2};
// For WaitProbe, which uses `probe` and `stragglers` to ask about all of a rank's waits.
inline constexpr GroupId kProbeGroup{3};
// For `plait status` across hosts, and for the guard.
inline constexpr GroupId kStatusGroup{4};
inline constexpr GroupId kGuardGroup{5};
// For the parameter server.
inline constexpr GroupId kTableGroup{6};
inline constexpr GroupId kLastReservedGroup = kTableGroup;

// A kind's position is its number on the wire, and means nothing else: add new ones before
// `kind_count`. `apply` and `refuse` keep their numbers and their first fields in every version, so
// that the error which refuses a rank of another version can name that rank.
enum class MessageKind : uint32_t {
  // Admission to the job.
  apply,
  refuse,
  absent,
  roster,
  // Departures (ranks that exit, die or become unreachable), and the gossip that spreads news of
  // them between hosts.
  goodbye,
  lost,
  ping,
  pong,
  gossip_hello,
  gossip,
  gossip_ack,
  // The failure log.
  report,
  // Forming groups.
  join,
  withdraw,
  waiting,
  formed,
  not_formed,
  shrinking,
  evict,
  evict_ack,
  // Within a group.
  leave,
  leave_context,
  failed,
  survivors,
  offer,
  accept,
  reject,
  data,
  key_ready,
  key_go,
  key_query,
  key_waiting,
  // Collectives between hosts.
  check,
  fragment,
  probe,
  stragglers,
  credit,
  // To kSyncGroup and kControllerGroup.
  sync,
  rpc,
  // Within a pipeline's group.
  packet,
  // Within a group, like `offer`.
  ready,
  // To kStatusGroup, kGuardGroup and kTableGroup.
  status,
  guard,
  ps,
  kind_count,  // Not a kind.
};

// The component that handles a kind of message. Messenger itself calls `admission`,
// `failure_detector` and `failure_log`. Any other message goes to the mailbox of its group, which
// rejects the kinds that it has no handler for.
enum class MessageHandler : uint8_t {
  none,  // The number is no MessageKind.
  admission,
  failure_detector,
  failure_log,
  group_resolver,
  channel,
  shrink,
  point_to_point,
  keyed_calls,
  leader_streams,
  straggler_probe,  // In kProbeGroup, WaitProbe.
  packet_streams,
  cluster_sync,
  controller,
  status,
  guard,
  ps,
};

// The dispatch table, indexed by kind.
inline constexpr auto kMessageHandlers = [] {
  using enum MessageKind;
  std::array<MessageHandler, static_cast<size_t>(kind_count)> table{};
  const auto route = [&](MessageHandler handler, auto... kinds) {
    ((table[static_cast<size_t>(kinds)] = handler), ...);
  };
  route(MessageHandler::admission, apply, refuse, absent, roster);
  route(MessageHandler::failure_detector, goodbye, lost, ping, pong);
  route(MessageHandler::failure_detector, gossip_hello, gossip, gossip_ack);
  route(MessageHandler::failure_log, report);
  route(MessageHandler::group_resolver, join, withdraw, waiting, formed, not_formed);
  route(MessageHandler::group_resolver, shrinking, evict, evict_ack);
  route(MessageHandler::channel, leave, leave_context, failed);
  route(MessageHandler::shrink, survivors);
  route(MessageHandler::point_to_point, offer, accept, reject, data, ready);
  route(MessageHandler::keyed_calls, key_ready, key_go, key_query, key_waiting);
  route(MessageHandler::leader_streams, check, fragment, credit);
  route(MessageHandler::straggler_probe, probe, stragglers);
  route(MessageHandler::packet_streams, packet);
  route(MessageHandler::cluster_sync, sync);
  route(MessageHandler::controller, rpc);
  route(MessageHandler::status, status);
  route(MessageHandler::guard, guard);
  route(MessageHandler::ps, MessageKind::ps);
  return table;
}();
static_assert(std::count(kMessageHandlers.begin(), kMessageHandlers.end(), MessageHandler::none) ==
                  0,
              "every MessageKind needs a handler in kMessageHandlers");

// `kind` may be any number that came from the wire. An unknown one gives `none`.
constexpr MessageHandler handler_of(MessageKind kind) {
  const auto index = static_cast<size_t>(kind);
  return index < kMessageHandlers.size() ? kMessageHandlers[index] : MessageHandler::none;
}

// Starts every message.
struct Envelope {
  GroupId group;
  MessageKind kind;
  uint32_t unused = 0;
};

}  // namespace plait
