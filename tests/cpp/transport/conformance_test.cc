// What transport.h, remote_transport.h and window.h promise, checked on every transport.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "base/doorbell.h"
#include "base/hash.h"
#include "transport/test_network.h"

namespace plait {
namespace {

std::string message_of(size_t size_bytes, uint64_t salt) {
  std::string text(size_bytes, static_cast<char>(salt));
  for (size_t i = 0; i < size_bytes; i += 7) text[i] = static_cast<char>(hash_mix(salt, i));
  return text;
}

class TransportTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    network = TestNetwork::make(GetParam());
    if (!network) GTEST_SKIP() << GetParam() << " is not installed";
  }

  static PeerId id_of(TestProcess& other, TestProcess& at) {
    PeerId peer{};
    at.locked([&] { peer = at.transport().peer(other.transport().address()); });
    return peer;
  }

  // Returns the id of `to` at `from`.
  static PeerId dial(TestProcess& from, TestProcess& to) {
    const PeerId peer = id_of(to, from);
    from.locked([&] { from.transport().connect(peer); });
    return peer;
  }

  static PeerId connect(TestProcess& from, TestProcess& to) {
    const PeerId peer = dial(from, to);
    const PeerId back = id_of(from, to);
    EXPECT_TRUE(from.wait([&] { return from.transport().connected(peer); }));
    EXPECT_TRUE(to.wait([&] { return to.transport().connected(back); }));
    return peer;
  }

  static bool receives(TestProcess& process, size_t messages) {
    return process.wait([&] { return process.messages.size() >= messages; });
  }

  // Waits, without turning the loop, for the one loss that `process` must hear of.
  static TestProcess::Disconnect disconnect_at(TestProcess& process) {
    EXPECT_TRUE(process.idle_until([&] { return !process.disconnects.empty(); }));
    std::vector<TestProcess::Disconnect> disconnects;
    process.locked([&] { disconnects = process.disconnects; });
    EXPECT_EQ(disconnects.size(), 1);
    return disconnects.at(0);
  }

  // UCX reports many ends only as timeouts or resets, and those must not pass for a death.
  static void expect_gone(DisconnectCause cause, DisconnectCause exactly) {
    if (GetParam() != "ucx" ||
        (cause != DisconnectCause::unreachable && cause != DisconnectCause::reset)) {
      EXPECT_EQ(cause, exactly);
    }
  }

  std::unique_ptr<TestNetwork> network;
};

class AnyTransport : public TransportTest {};

TEST_P(AnyTransport, MessagesOfAllSizesArriveWholeAndInOrder) {
  TestProcess& a = network->add();
  TestProcess& b = network->add();
  const PeerId peer = dial(a, b);  // The first are sent before it is connected.
  std::vector<std::string> sent;
  for (int round = 0; round < 6; ++round) {
    for (const size_t size : {size_t{0}, kMaxMessageBytes, size_t{1}, size_t{8191}, size_t{56},
                              size_t{65537}, size_t{7}}) {
      const std::string& text = sent.emplace_back(message_of(size, sent.size()));
      const Bytes all = std::as_bytes(std::span(text));
      const Bytes pieces[] = {all.first(size / 3), {}, all.subspan(size / 3)};
      a.locked([&] { a.transport().send(peer, pieces, Urgency::lazy); });
    }
  }
  ASSERT_TRUE(receives(b, sent.size()));
  EXPECT_TRUE(b.messages == sent);
  EXPECT_EQ(b.senders, std::vector(sent.size(), id_of(a, b)));
  EXPECT_FALSE(b.misaligned);
}

TEST_P(AnyTransport, AnIdlePeerAnswersUrgentMessages) {
  TestProcess& a = network->add();
  const PeerId peer = connect(a, network->add());
  for (size_t round = 1; round <= 20; ++round) {
    a.locked([&] { a.send(peer, "ping"); });
    ASSERT_TRUE(round % 2 == 0 ? receives(a, round)
                               : a.idle_until([&] { return a.messages.size() == round; }));
  }
}

TEST_P(AnyTransport, ManyPeersAreToldApart) {
  TestProcess& hub = network->add();
  std::vector<TestProcess*> spokes;
  for (int i = 0; i < 4; ++i) {
    TestProcess& spoke = *spokes.emplace_back(&network->add());
    const PeerId peer = dial(spoke, hub);
    spoke.locked([&] { spoke.send(peer, std::to_string(i)); });
  }
  ASSERT_TRUE(receives(hub, spokes.size()));
  for (size_t i = 0; i < spokes.size(); ++i) {
    EXPECT_EQ(hub.senders[i], id_of(*spokes[std::stoi(hub.messages[i])], hub));
  }
}

TEST_P(AnyTransport, RoomRunsOutAndComesBack) {
  TestProcess& a = network->add();
  TestProcess& b = network->add();
  const PeerId peer = connect(a, b);
  const std::string text = message_of(kMaxMessageBytes, 1);
  constexpr size_t kPlenty = 1000;
  size_t sent = 0;
  // Its lock keeps the receiver from reading.
  b.locked([&] {
    a.locked([&] {
      for (; sent < kPlenty && a.transport().has_room(peer, text.size()); ++sent) {
        a.send(peer, text);
      }
    });
  });
  EXPECT_GT(sent, 0);
  EXPECT_LT(sent, kPlenty);
  ASSERT_TRUE(receives(b, sent));
  EXPECT_TRUE(a.wait([&] { return a.transport().has_room(peer, text.size()); }));
  EXPECT_TRUE(a.wait([&] { return a.transport().flushed(); }));
}

TEST_P(AnyTransport, TheEndComesAfterTheLastMessage) {
  TestProcess& a = network->add();
  TestProcess& b = network->add();
  const PeerId peer = connect(a, b);
  const PeerId back = id_of(a, b);
  constexpr size_t kMessages = 30;
  b.locked([&] { b.send(back, "unread, perhaps"); });
  a.locked([&] {
    for (size_t i = 0; i < kMessages; ++i) a.send(peer, message_of(50'000, i));
  });
  ASSERT_TRUE(a.wait([&] { return a.transport().flushed(); }));
  a.locked([&] {
    a.transport().close();
    a.send(peer, "too late");
    EXPECT_FALSE(a.transport().connected(peer));
  });
  const TestProcess::Disconnect lost = disconnect_at(b);
  EXPECT_EQ(lost.peer, back);
  EXPECT_EQ(lost.cause, DisconnectCause::ended);
  EXPECT_EQ(lost.after_messages, kMessages);
  b.locked([&] {
    b.send(back, "to nobody");
    EXPECT_FALSE(b.transport().connected(back));
    EXPECT_FALSE(b.transport().has_room(back, 1));
  });
  EXPECT_TRUE(b.wait([&] { return b.transport().flushed(); }));
}

TEST_P(AnyTransport, AKilledPeerIsReportedToAnIdleOne) {
  TestProcess& a = network->add();
  network->start_victim(a.transport().address(), 5);
  ASSERT_TRUE(receives(a, 5));
  network->kill_victim();
  const TestProcess::Disconnect lost = disconnect_at(a);
  EXPECT_EQ(lost.peer, a.senders[0]);
  expect_gone(lost.cause, DisconnectCause::ended);
}

TEST_P(AnyTransport, ConnectingToAProcessThatHasEndedFails) {
  TestProcess& a = network->add();
  TestProcess& gone = network->add();
  gone.locked([&] { gone.transport().close(); });
  const PeerId peer = dial(a, gone);
  const TestProcess::Disconnect lost = disconnect_at(a);
  EXPECT_EQ(lost.peer, peer);
  expect_gone(lost.cause, DisconnectCause::never_connected);
}

TEST_P(AnyTransport, TheSenderOfAMalformedMessageIsDropped) {
  TestProcess& a = network->add();
  TestProcess& b = network->add();
  const PeerId peer = connect(a, b);
  a.locked([&] {
    for (const char* text : {"first", "malformed", "third"}) a.send(peer, text);
  });
  EXPECT_EQ(disconnect_at(b).cause, DisconnectCause::unreachable);
  EXPECT_EQ(disconnect_at(a).peer, peer);
  if (GetParam() == "tcp") {
    EXPECT_EQ(disconnect_at(a).cause, DisconnectCause::reset)
        << "a process that lives must not pass for dead";
  }
  EXPECT_EQ(b.messages, std::vector<std::string>{"first"});
}

class RealTransport : public TransportTest {};

TEST_P(RealTransport, AnotherKeyIsRefusedAndDisturbsNobody) {
  TestProcess& a = network->add();
  TestProcess& stranger = network->add("another secret");
  const PeerId peer = dial(stranger, a);
  stranger.locked([&] { stranger.send(peer, "let me in"); });
  EXPECT_EQ(disconnect_at(stranger).cause, DisconnectCause::never_connected);

  TestProcess& member = network->add();
  const PeerId same = connect(member, a);
  member.locked([&] { member.send(same, "ping"); });
  ASSERT_TRUE(receives(member, 1));
  a.locked([&] {
    EXPECT_EQ(a.messages, std::vector<std::string>{"ping"});
    EXPECT_TRUE(a.disconnects.empty());
  });
}

class BetweenHosts : public TransportTest {};

TEST_P(BetweenHosts, BothSidesMayConnectAtOnceAndAgain) {
  for (int round = 0; round < 3; ++round) {
    TestProcess& a = network->add();
    TestProcess& b = network->add();
    const PeerId peer = id_of(b, a);
    const PeerId back = id_of(a, b);
    const auto begin = [](TestProcess& process, PeerId to) {
      process.transport().connect(to);
      EXPECT_FALSE(process.transport().has_room(to, 1));
      process.send(to, "one");
      process.transport().connect(to);
      process.send(to, "two");
    };
    a.locked([&] {
      begin(a, peer);
      b.locked([&] { begin(b, back); });
    });
    for (TestProcess* process : {&a, &b}) {
      ASSERT_TRUE(receives(*process, 2));
      process->locked([&] {
        EXPECT_EQ(process->messages, (std::vector<std::string>{"one", "two"}));
        EXPECT_TRUE(process->disconnects.empty());
      });
    }
  }
}

TEST_P(BetweenHosts, AnIdlePeerReadsLazyMessagesToo) {
  TestProcess& a = network->add();
  TestProcess& b = network->add();
  const PeerId peer = connect(a, b);
  const Bytes pieces[] = {bytes_of(peer)};
  a.locked([&] { a.transport().send(peer, pieces, Urgency::lazy); });
  EXPECT_TRUE(b.idle_until([&] { return b.messages.size() == 1; }));
}

class WithinAHost : public TransportTest {
 protected:
  static constexpr size_t kWindowBytes = 8192;

  void SetUp() override {
    TransportTest::SetUp();
    a = &network->add();
    b = &network->add();
    peer = connect(*a, *b);
    back = id_of(*a, *b);
  }
  std::unique_ptr<Window> create(uint64_t key) {
    std::unique_ptr<Window> window;
    a->locked([&] {
      window = a->transport().create_window(key, {&peer, 1}, kWindowBytes);
      a->send(peer, "made");
    });
    EXPECT_TRUE(receives(*b, ++made));
    return window;
  }
  std::unique_ptr<Window> claim(uint64_t key) {
    std::unique_ptr<Window> window;
    b->locked([&] { window = b->transport().claim_window(key, back, {&back, 1}, kWindowBytes); });
    return window;
  }

  TestProcess* a = nullptr;
  TestProcess* b = nullptr;
  PeerId peer{};
  PeerId back{};
  size_t made = 0;
};

TEST_P(WithinAHost, AWindowIsZeroedSharedAndOutlivesItsCreator) {
  EXPECT_EQ(claim(1), nullptr);
  auto made_here = create(1);
  const auto claimed = claim(1);
  ASSERT_NE(claimed, nullptr);
  EXPECT_EQ(std::count(claimed->data(), claimed->data() + kWindowBytes, std::byte{}), kWindowBytes);
  made_here->data()[kWindowBytes - 1] = std::byte{7};
  made_here.reset();
  a->locked([&] { a->transport().close(); });
  disconnect_at(*b);
  claimed->notify_others(kWorkspaceTopic);
  EXPECT_EQ(claimed->data()[kWindowBytes - 1], std::byte{7});
}

TEST_P(WithinAHost, ADeclinedWindowIsDropped) {
  b->locked([&] { b->transport().decline_window(1); });
  create(1);
  create(2);
  b->locked([&] { b->transport().decline_window(2); });
  EXPECT_EQ(claim(1), nullptr);
  EXPECT_EQ(claim(2), nullptr);
}

TEST_P(WithinAHost, PeersReachSharedBuffersUntilTheyAreRevoked) {
  const auto own = create(1);
  const auto theirs = claim(1);
  const size_t page = own->page_bytes();
  std::byte* const data = a->allocate_shared(4 * page);
  EXPECT_FALSE(own->locate(&page, sizeof(page)));
  EXPECT_FALSE(own->locate(data + page, 4 * page));
  const auto held = theirs->map(0, own->locate(data + 8, 3 * page));
  std::byte* const mapped = held.get();
  std::memset(mapped, 5, 3 * page);
  EXPECT_EQ(std::count(data, data + 4 * page, std::byte{5}), 3 * page);

  std::byte copy[2] = {};
  if (theirs->read(0, reinterpret_cast<uintptr_t>(data + 7), copy)) {
    EXPECT_TRUE(copy[0] == std::byte{0} && copy[1] == std::byte{5});
  }

  own->revoke(data + 8, 3 * page);
  EXPECT_FALSE(own->locate(data + 8, 3 * page));
  EXPECT_EQ(data[page - 1], std::byte{5});
  EXPECT_EQ(data[3 * page], std::byte{5});
  mapped[page] = std::byte{9};
  // The simulator keeps a list of such pages instead.
  if (GetParam() == "shm") {
    EXPECT_NE(data[8 + page], std::byte{9});
  }
}

const auto kNamed = [](const auto& test) { return test.param; };
INSTANTIATE_TEST_SUITE_P(, AnyTransport,
                         testing::Values("shm", "tcp", "tls", "ucx", "simulated_shm",
                                         "simulated_remote"),
                         kNamed);
INSTANTIATE_TEST_SUITE_P(, RealTransport, testing::Values("shm", "tcp", "tls", "ucx"), kNamed);
INSTANTIATE_TEST_SUITE_P(, BetweenHosts, testing::Values("tcp", "tls", "ucx", "simulated_remote"),
                         kNamed);
INSTANTIATE_TEST_SUITE_P(, WithinAHost, testing::Values("shm", "simulated_shm"), kNamed);

}  // namespace
}  // namespace plait

int main(int count, char** arguments) {
  if (count == 5 && arguments[1] == std::string_view("victim")) {
    plait::run_victim(arguments[2], arguments[3], std::stoi(arguments[4]));
    return 1;
  }
  testing::InitGoogleTest(&count, arguments);
  return RUN_ALL_TESTS();
}
