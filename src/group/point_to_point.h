#pragma once

#include <array>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <unordered_map>

#include "cluster/channel.h"
#include "collective/services.h"
#include "collective/stall.h"

namespace plait {

// A group's sends and receives. Runs under the loop's lock.
//
// A sender offers its tag, type and count, and the data too if it is short. The receiver matches
// the offer with its oldest fitting receive, and accepts or rejects it. Long data follows only
// then, as fast as the transport has room, so no unmatched send holds up another.
class PointToPoint {
 public:
  PointToPoint(const Services& services, Channel& channel)
      : services_(services), channel_(channel) {}

  void send(Request request, Rank peer, int64_t tag);
  void recv(Request request, Rank peer, int64_t tag);

  void on_message(Rank member, MessageKind kind, Reader& body);
  bool poll();
  // Fails the group if a call needs a member that is gone.
  void check_peers();
  void fail_all(const Failure& failure);

  // Nothing unless the operation is one of these calls.
  std::optional<WaitReport> describe(const PendingOperation& operation) const;

  size_t pending() const { return sends_.size() + receive_count_ + arriving_.size(); }
  bool sending() const { return !sends_.empty(); }
  bool receiving() const { return receive_count_ + arriving_.size() != 0; }
  // Whether somebody waits for a send to that member, or for a receive that only it can match.
  bool is_awaited(Operation operation, Rank member) const;

 private:
  struct Transfer {
    Request request;
    Rank peer;
    int64_t tag;
    size_t moved_bytes = 0;
    Time first_fragment = kNever;  // Only for the trace.

    size_t size_bytes() const;
  };
  struct OfferHead {
    uint64_t id;
    int64_t tag;
    uint64_t count;
    DataType type;
    uint8_t refused;   // The body is the reason.
    uint8_t has_data;  // The body is the data.
    std::array<uint8_t, 5> unused = {};
  };
  struct Offer {
    Rank sender;
    OfferHead head;
    std::vector<std::byte> body;
  };

  void on_offer(Rank sender, Reader& body);
  void match(Transfer receive, Rank sender, const OfferHead& offer, Bytes body);
  void on_data(Rank sender, Reader& body);
  bool stream(Transfer& send, uint64_t id);
  void note_fragment(Transfer& transfer) const;
  void succeed(Transfer& transfer);
  void finish_receive(Transfer& receive);
  bool is_deserted(const Transfer& transfer) const;
  Stall stall(const Transfer& transfer) const;
  template <typename Self, typename Visit>
  static const Transfer* find_transfer(Self& self, Visit visit);

  const Services& services_;
  Channel& channel_;

  uint64_t last_id_ = 0;
  std::map<uint64_t, Transfer> sends_;
  std::map<Rank, std::deque<uint64_t>> accepted_;  // For each peer, the sends that may stream.

  // Unmatched, by tag and oldest first.
  std::unordered_map<int64_t, std::list<Transfer>> receives_;
  std::unordered_map<int64_t, std::list<Offer>> offers_;
  size_t receive_count_ = 0;
  std::map<std::pair<Rank, uint64_t>, Transfer> arriving_;  // Matched; by sender and its id.
};

}  // namespace plait
