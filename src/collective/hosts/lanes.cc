// Sizes the streams between hosts by the path, and passes each message to its lane. Callers hold
// the event loop's lock.

#include "collective/hosts/lanes.h"

#include <algorithm>

namespace plait {

LeaderStreams& Lanes::operator[](size_t lane) {
  while (lanes_.size() <= lane) {
    const auto index = static_cast<LeaderStreams::LaneIndex>(lanes_.size());
    lanes_.emplace_back(channel_, order_, index, tuning_, codec_).set_window(window_bytes_);
  }
  return lanes_[lane];
}

Duration Lanes::longest_round_trip(const Topology& topology) const {
  Duration longest{};
  for (int host = 0; host < topology.host_count(); ++host) {
    const ProcessId leader = channel_.members()[topology.leader(host)];
    longest = std::max(longest, channel_.messenger().round_trip(leader));
  }
  return longest;
}

void Lanes::fit(Duration round_trip) {
  const auto path_bytes =
      static_cast<size_t>(Seconds(round_trip).count() * tuning_.path_bytes_per_second);
  // Even a short path gets three lanes, since a peer may be slow to answer.
  depth_ = std::min(3 + divide_up(path_bytes, tuning_.segment_bytes), kMaxDepth);
  window_bytes_ =
      std::clamp(path_bytes, tuning_.stream_window_bytes, tuning_.max_stream_window_bytes);
  for (LeaderStreams& lane : lanes_) lane.set_window(window_bytes_);
}

std::vector<Rank> Lanes::awaited() const {
  std::vector<Rank> members;
  for (const LeaderStreams& lane : lanes_) {
    std::ranges::copy(lane.awaited(), std::back_inserter(members));
  }
  return members;
}

void Lanes::on_message(MemberIndex member, MessageKind kind, Reader& body) {
  const size_t lane = kind == MessageKind::check ? 0 : body.get<LeaderStreams::LaneIndex>();
  Reader::require(lane < kMaxDepth);
  (*this)[lane].on_message(member, kind, body);
}

}  // namespace plait
