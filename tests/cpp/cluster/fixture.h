#pragma once

// One rank on a virtual clock and a fake transport. A test plays all the other ranks: it feeds
// messages in by hand, and looks at the messages that come out.

#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "cluster/fake_transport.h"
#include "cluster/groups/group_resolver.h"

namespace plait::cluster_test {

using namespace std::chrono_literals;
using fake::FakeTransport;
using fake::SentMessage;
using testing::HasSubstr;
using Kind = MessageKind;
using Ranks = std::vector<Rank>;

inline constexpr GroupId kGroup{100};

// A loop whose time moves only in advance() and stall().
class VirtualLoop {
  struct VirtualClock final : Clock {
    Time time = Time(1h);
    Time now() const override { return time; }
  };
  VirtualClock clock_;
  Doorbell doorbell_;

 public:
  // Runs `action` under the loop's lock, and then the loop until it is idle.
  void act(const std::function<void()>& action) {
    loop.locked(action);
    loop.serve();
    loop.raise_if_failed();
  }
  // Moves the time without running the loop, as for a rank that is not scheduled.
  void stall(Duration duration) { clock_.time += duration; }
  void advance(Duration duration) {
    for (const Time end = clock_.time + duration; clock_.time < end;) {
      clock_.time += kTick;
      act([] {});
    }
  }

  Loop loop{clock_, doorbell_, [] {}};
};

// Stands for a group's calls.
struct FakeCalls : Channel::Delegate {
  std::vector<std::pair<Rank, Kind>> messages;  // With the member that sent each.
  int errors = 0;
  uint64_t issued = 0;
  uint64_t succeeded = 0;
  uint64_t running = 0;  // The number of the collective that this member is in, or 0.

  void on_message(MemberIndex member, Kind kind, Reader& /*body*/) override {
    messages.emplace_back(member, kind);
  }
  void on_error() override { ++errors; }
  uint64_t finished_calls() const override { return succeeded; }
  bool is_finishing(uint64_t calls) const override { return running != 0 && running <= calls; }
  IssuedCalls issued_calls() const override { return {issued}; }
  uint64_t latest_success() const override { return succeeded; }
  bool waits_beyond(MemberIndex /*member*/, const IssuedCalls& calls) const override {
    return running > calls.collectives;
  }
};

inline Process process_of(Rank rank, int world_size, uint64_t host = 0) {
  return {.rank = rank,
          .pid = 1000 + rank,
          .host_name = "h" + std::to_string(host),
          .world_size = world_size,
          .address = std::to_string(rank),
          .host_id = host};
}

class TestRank : public VirtualLoop {
 public:
  // Without a roster.
  explicit TestRank(Rank self) : messenger(loop, transport, self) {}
  // `hosts` has each rank's host.
  TestRank(Rank self, const std::vector<uint64_t>& hosts) : TestRank(self) {
    set_roster(hosts);
    transport.sent.clear();
  }

  void set_roster(const std::vector<uint64_t>& hosts) {
    const auto size = static_cast<int>(hosts.size());
    std::vector<Process> processes(size);
    for (Rank rank = 0; rank < size; ++rank) processes[rank] = process_of(rank, size, hosts[rank]);
    act([&] { messenger.set_roster(processes); });
  }
  std::unique_ptr<Channel> open(const Membership& membership, Channel::Delegate& delegate) {
    return loop.locked([&] { return std::make_unique<Channel>(messenger, membership, delegate); });
  }

  // Throws the Error for which a transport would drop the sender.
  void receive(Rank from, Kind kind, const Writer& body = {}, GroupId group = kNoGroup) {
    const Envelope envelope{group, kind};
    const std::vector<std::byte> message =
        concatenate(std::array{bytes_of(envelope), body.bytes()});
    act([&] { transport.receiver->on_message(PeerId(from), message); });
  }
  void disconnect(Rank rank, DisconnectCause cause = DisconnectCause::ended) {
    act([&] { transport.receiver->on_lost(PeerId(rank), cause, ""); });
  }

  // Removes the sent messages of that kind from the record, and returns them.
  std::vector<SentMessage> take(Kind kind) {
    std::vector<SentMessage> taken;
    std::erase_if(transport.sent, [&](const SentMessage& message) {
      if (message.envelope.kind == kind) taken.push_back(message);
      return message.envelope.kind == kind;
    });
    return taken;
  }
  // The same, for their receivers alone.
  Ranks take_receivers(Kind kind) { return receivers(take(kind)); }
  static Ranks receivers(const std::vector<SentMessage>& messages) {
    Ranks ranks(messages.size());
    std::ranges::transform(messages, ranks.begin(), &SentMessage::to);
    return ranks;
  }

  FakeTransport transport;
  Messenger messenger;
};

// Keeps what an OnFormed is given.
struct FormedResult {
  std::optional<Membership> group;
  std::optional<Failure> failure;

  bool pending() const { return !group && !failure; }
  OnFormed callback() {
    return [this](Formed outcome) {
      if (auto* const failed = std::get_if<Failure>(&outcome)) {
        failure = std::move(*failed);
      } else {
        group = std::get<Membership>(std::move(outcome));
      }
    };
  }
};

inline Writer with_failure(Writer head, const Failure& failure) {
  failure.write(head);
  return head;
}

// The body of a `gossip` message with one notice.
inline Writer notice(Rank author, uint64_t number, Envelope envelope, const Writer& body = {},
                     const std::vector<uint8_t>& sent_directly = {}) {
  const std::vector content(body.bytes().begin(), body.bytes().end());
  return Writer().put(author).put(number).put(envelope).put_list(sent_directly).put_list(content);
}

}  // namespace plait::cluster_test
