#pragma once

#include <array>
#include <list>
#include <map>
#include <memory>
#include <unordered_map>
#include <variant>

#include "cluster/groups/channel.h"
#include "group/group_services.h"
#include "group/stalled_call.h"
#include "transport/byte_stream.h"

namespace plait {

// Matches and carries a group's sends and receives. Callers hold the event loop's lock, which
// guards it.
//
// A sender offers its tag, type and count, and the data too if it is short. The receiver matches
// the offer with its oldest receive for that tag and sender, and accepts or rejects it. Long data
// follows only then, as fast as the transport has room, so no unmatched send holds up another.
// Between hosts, a long receive that is sure to match the sender's next offer says so in advance.
// That saves the wait for the acceptance.
//
// After a rejection the two ends exchange descriptions of their calls, so that both get the same
// error with both call sites. Each may first have to ask its blocked caller for the call site.
class PointToPoint {
 public:
  PointToPoint(const GroupServices& services, Channel& channel)
      : services_(services), channel_(channel) {}

  void send(Request request, MemberIndex peer, int64_t tag);
  void recv(Request request, MemberIndex peer, int64_t tag);

  void on_message(MemberIndex member, MessageKind kind, Reader& body);
  // Sends fragments of accepted data, and descriptions that have waited for a call site. Returns
  // whether there were any.
  bool poll();
  // Fails the group if a call needs a member that is gone (has died or left).
  void check_peers();
  void fail_all(const Failure& failure);

  // What `operation` waits for, or nothing if it is not one of these calls.
  std::optional<WaitReport> describe(const PendingOperation& operation) const;

  size_t pending() const { return sends_.size() + receive_count_ + arriving_.size(); }
  bool sending() const { return !sends_.empty(); }
  bool receiving() const { return receive_count_ + arriving_.size() != 0; }
  // Whether the program waits for an `operation` (send or recv) that only `member` can match.
  bool is_awaited(Operation operation, MemberIndex member) const;

 private:
  // A send or a receive.
  struct Transfer {
    Request request;
    MemberIndex peer;  // kAnySource only for an unmatched receive.
    int64_t tag;
    bool eager = false;            // A send whose data went with its offer.
    bool accepted = false;         // A send whose data is in outgoing_.
    bool announced = false;        // A receive that has sent `ready`.
    bool mismatched = false;       // It does not fit the call that it was matched with.
    std::string peers_call = {};   // If so, the description of that call, once it has come.
    Time first_fragment = kNever;  // Only for the trace.
    StreamReceiver<std::monostate> incoming = StreamReceiver<std::monostate>();  // Once matched.

    size_t size_bytes() const;
    std::string describe() const;  // "send(float32[4])".
  };
  // Starts an `offer` message.
  struct OfferHead {
    uint64_t id;
    int64_t tag;
    uint64_t count;
    DataType type;
    uint8_t refused;   // 1 if the sender cannot run its call.
    uint8_t has_data;  // 1 if the body is the data.
    std::array<uint8_t, 5> unused = {};
  };
  // A `ready` message. It accepts the first offer with its tag after the one numbered `last_offer`,
  // if that has its type and count.
  struct Ready {
    uint64_t last_offer;
    int64_t tag;
    uint64_t count;
    DataType type;
    std::array<uint8_t, 7> unused = {};
  };
  struct Offer {
    MemberIndex sender;
    OfferHead head;
    std::vector<std::byte> body;
  };

  void announce(Transfer& receive);
  void on_ready(MemberIndex receiver, const Ready& ready);
  void start_if_accepted(uint64_t id, Transfer& send, const Ready& ready);
  void start_data(uint64_t id, Transfer& send);
  void on_offer(MemberIndex sender, Reader& body);
  void match(Transfer receive, MemberIndex sender, const OfferHead& offer, Bytes body);
  bool explain_receive(MemberIndex sender, uint64_t id);
  bool explain_send(uint64_t id);
  bool explain_mismatches();
  void fail_with_mismatch(Transfer& transfer);
  void on_data(MemberIndex sender, Reader& body);
  void note_fragment(Transfer& transfer) const;
  void succeed(Transfer& transfer);
  void finish_receive(Transfer& receive);
  bool peer_lost(const Transfer& transfer) const;
  StalledCall stall(const Transfer& transfer) const;
  template <typename Self, typename Visit>
  static const Transfer* find_transfer(Self& self, Visit visit);

  const GroupServices& services_;
  Channel& channel_;

  uint64_t last_id_ = 0;
  std::map<uint64_t, Transfer> sends_;  // By id, from the offer until they end.
  // By peer, the data of accepted sends, tagged with their ids. No stream is empty.
  std::map<Rank, StreamSender<uint64_t>> outgoing_;
  std::map<std::pair<Rank, int64_t>, Ready> ready_;  // By peer and tag: those that await a send.

  // Unmatched, by tag and oldest first.
  std::unordered_map<int64_t, std::list<Transfer>> receives_;
  std::unordered_map<int64_t, std::list<Offer>> offers_;
  size_t receive_count_ = 0;
  // Matched receives that await their data, or the description of a send that they have rejected.
  // By sender and the send's id.
  std::map<std::pair<Rank, uint64_t>, Transfer> arriving_;
  std::unordered_map<Rank, uint64_t> last_offers_;  // By sender, the id of its latest offer.
  // The mismatched transfers that wait for their call site, by their keys in sends_ and arriving_.
  std::vector<uint64_t> unexplained_sends_;
  std::vector<std::pair<Rank, uint64_t>> unexplained_receives_;
};

}  // namespace plait
