#pragma once

#include <cstddef>
#include <cstdint>

namespace plait {

// Raised by any change to a message, a board or an algorithm. Ranks must have the same.
inline constexpr uint32_t kProtocolVersion = 2;

// So that a member list fits in one message.
inline constexpr int kMaxRanks = 16384;
inline constexpr size_t kMaxNameBytes = 1024;

enum class GroupId : uint64_t {};
// For messages that belong to no group.
inline constexpr GroupId kNoGroup{0};
// For cluster_sync and the single controller. The ids of real groups are hashes.
inline constexpr GroupId kSyncGroup{1};
inline constexpr GroupId kOrdersGroup{2};
// For `inquiry` and `stragglers` about all of a rank's waits.
inline constexpr GroupId kProbeGroup{3};
inline constexpr GroupId kLastReservedGroup = kProbeGroup;

// docs/formats.md gives each body. The first two keep their numbers and their first fields in
// every version, so that a rank of another version can be refused by name.
enum class MessageKind : uint32_t {
  // Admission to the job.
  apply,
  refuse,
  absent,
  roster,
  // Departures, and the grapevine that spreads them between hosts.
  goodbye,
  lost,
  ping,
  pong,
  greeting,
  news,
  heard,
  // The failure log.
  report,
  // The resolver.
  join,
  withdraw,
  waiting,
  formed,
  not_formed,
  shrinking,
  turned_out,
  turned_out_heard,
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
  verdict,
  piece,
  inquiry,
  stragglers,
  credit,
  // To kSyncGroup and kOrdersGroup.
  sync,
  parcel,
  // Within a pipeline's group.
  packet,
};

// Starts every message.
struct Envelope {
  GroupId group;
  MessageKind kind;
  uint32_t unused = 0;
};

}  // namespace plait
