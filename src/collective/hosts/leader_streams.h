#pragma once

#include <functional>
#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/coroutine.h"
#include "cluster/groups/channel.h"
#include "collective/hosts/fragment_codec.h"
#include "collective/tuning.h"
#include "kernels/partials.h"
#include "transport/byte_stream.h"

namespace plait {

// Whether a collective is matched by its position or by a key. The two kinds run side by side, so
// every message of a collective between hosts starts with this.
enum class CallOrder : uint64_t { ordered, keyed };

// The byte streams over which one member's collectives send data to other members, mostly between
// hosts' leaders (first members). It is one of several Lanes. Callers hold the event loop's lock,
// which guards it.
//
// Each send() pairs with the peer's next receive() from this member, which must have the same size.
// Data goes straight from the sender's array into the receiver's. A sender may run ahead of the
// posted receives only by the receiver's window, which bounds what a receiver has to keep.
class LeaderStreams {
 public:
  using LaneIndex = uint16_t;

  // Borrows `channel`, `tuning` and `codec`.
  LeaderStreams(Channel& channel, CallOrder order, LaneIndex lane, const Tuning& tuning,
                FragmentCodec& codec)
      : channel_(channel), order_(order), lane_(lane), tuning_(tuning), codec_(codec) {}

  // Applies to the receives that are posted from now on.
  void set_window(size_t window_bytes) { window_bytes_ = window_bytes; }

  // These three borrow their arguments until complete() has returned, or the group has failed.
  void send(MemberIndex to, Bytes data, FragmentFormat format = {});
  // With `partials`, the arriving bytes are combined with `data` instead of replacing it.
  void receive(MemberIndex from, std::span<std::byte> data, const Partials* partials = nullptr);
  // Sends `data`, and combines the peer's into it. The peer does likewise, and both get the same
  // bits.
  void combine_with(MemberIndex member, std::span<std::byte> data, const Partials& partials);
  // Drives all sends and receives until they have ended. Nothing is sent before it runs, unless
  // an arriving fragment would overwrite unsent bytes. Always returns true.
  Coroutine<bool> complete();

  // Whole messages outside the streams, for the check that all members have made the same call. The
  // receiver cannot know their size. `head` has at most 56 bytes.
  void send_check(MemberIndex to, Bytes head, Bytes body);
  // Await the result. `read` gets the message in the transport's buffer, or a copy if it came
  // early. Either is valid only while `read` runs.
  auto receive_check(MemberIndex from, std::function<void(Bytes)> read) {
    expect_check(from, std::move(read));
    return Until([this] { return !awaited_check_; });
  }

  // The members without which the current wait cannot end.
  std::vector<Rank> awaited() const;

  // `body` follows the CallOrder, and for a fragment or a credit also the LaneIndex.
  void on_message(MemberIndex member, MessageKind kind, Reader& body);

 private:
  // What to do with the bytes that arrive for one receive().
  struct Sink {
    const Partials* partials = nullptr;
    // If the buffer is also being sent, the position of its unfilled part in the outgoing stream.
    std::optional<uint64_t> sent_at = std::nullopt;
    bool theirs_first = false;  // The order of the inputs when combining.
  };
  struct Peer {
    explicit Peer(uint64_t window) : out(window), in(window) {}

    bool busy() const { return !out.empty() || !in.empty(); }
    // Whether storing `size_bytes` now would overwrite data that has not been sent.
    bool would_overwrite(const Sink& sink, size_t size_bytes) const {
      return sink.sent_at && out.sent() < *sink.sent_at + size_bytes;
    }
    bool store(StreamReceiver<Sink>::Entry& entry, Bytes fragment) const;
    void store_kept() { in.store_kept(std::bind_front(&Peer::store, this)); }

    StreamSender<FragmentFormat> out;
    StreamReceiver<Sink> in;
    std::list<std::vector<std::byte>> early_checks;  // They came before receive_check().
    bool listed = false;                             // Whether it is in busy_.
  };
  // Starts each `fragment` and `credit` message.
  struct Head {
    CallOrder order;
    LaneIndex lane;
    FragmentFormat format;
    uint32_t decoded_bytes;  // Stream positions count these, whatever the format.
    uint64_t grant;          // The stream position up to which this message's receiver may send.
  };

  Peer& peer(MemberIndex member) {
    return peers_.try_emplace(member, tuning_.stream_window_bytes).first->second;
  }
  Peer& busy_peer(MemberIndex member);
  void post(MemberIndex from, std::span<std::byte> data, const Sink& sink);
  bool pump(MemberIndex member, Peer& peer);
  bool advance();
  void expect_check(MemberIndex from, std::function<void(Bytes)> read);

  Channel& channel_;
  const CallOrder order_;
  const LaneIndex lane_;
  const Tuning& tuning_;
  FragmentCodec& codec_;
  size_t window_bytes_ = tuning_.stream_window_bytes;
  std::unordered_map<Rank, Peer> peers_;
  std::vector<Rank> busy_;  // The peers with unfinished sends or receives.
  std::optional<MemberIndex> awaited_check_;
  std::function<void(Bytes)> read_check_;
};

}  // namespace plait
