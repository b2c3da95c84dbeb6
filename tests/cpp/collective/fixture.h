#pragma once

// One member of a group whose peers are played by the test: it hands the component under test each
// incoming message, and reads what the component sends. Everything runs on the test's thread.

#include <gmock/gmock.h>

#include <numeric>

#include "cluster/fake_transport.h"
#include "cluster/groups/channel.h"
#include "collective/algorithms.h"
#include "group/group_services.h"

namespace plait::fake {

// A window that reaches no other process.
class PrivateWindow final : public Window {
 public:
  int notifications = 0;

 private:
  std::byte* data() override { return nullptr; }
  void notify_others(Topics /*topics*/) override { ++notifications; }
  SharedBuffer locate(const void* /*data*/, size_t /*size_bytes*/) override { return {}; }
  std::shared_ptr<std::byte> map(size_t /*other*/, const SharedBuffer& /*at*/) override {
    return nullptr;
  }
  bool read(size_t /*other*/, uint64_t /*address*/, std::span<std::byte> /*to*/) override {
    return false;
  }
  void revoke(void* /*data*/, size_t /*size_bytes*/) override {}
  size_t page_bytes() const override { return 4096; }
};

// Ordinary memory in place of the shared memory of up to 64 members.
class PrivateWorkspace {
 public:
  static constexpr size_t kSlotBytes = 512;

  Workspace view(MemberIndex self, int size, int fan_in = 8) {
    const Workspace::Layout layout{size, kSlotBytes, fan_in};
    if (layout.size_bytes() > sizeof(Memory)) throw Error("too many members");
    return {window, memory_->bytes.data(), self, layout};
  }

  PrivateWindow window;

 private:
  struct alignas(kFalseSharingBytes) Memory {
    std::array<std::byte, 128 << 10> bytes{};
  };
  std::unique_ptr<Memory> memory_ = std::make_unique<Memory>();
};

// Member `self` of the group "test", which has ranks 0 to size - 1. It holds its loop's lock for as
// long as it lives.
class Member : private Channel::Delegate {
 public:
  Member(Rank self, int size)
      : messenger(loop, transport, self), channel(with_roster(size), membership(size), *this) {}

  // The oldest message that the test has not taken yet, which must be that one.
  std::vector<std::byte> take(Rank to, MessageKind kind) {
    if (transport.sent.empty()) throw std::logic_error("nothing was sent");
    SentMessage message = std::move(transport.sent.front());
    transport.sent.erase(transport.sent.begin());
    EXPECT_EQ(message.to, to);
    EXPECT_EQ(static_cast<int>(message.envelope.kind), static_cast<int>(kind));
    return std::move(message.body);
  }
  bool sent_nothing() const { return transport.sent.empty(); }

  SystemClock clock;
  Doorbell doorbell;
  Loop loop{clock, doorbell, [] {}};
  Loop::Lock lock{loop};
  FakeTransport transport;
  Messenger messenger;
  Channel channel;

 private:
  Messenger& with_roster(int size) {
    std::vector<Process> processes(size);
    for (Rank rank = 0; rank < size; ++rank) {
      processes[rank].rank = rank;
      processes[rank].address = std::to_string(rank);
      transport.connected_peers.insert(rank);
    }
    messenger.set_roster(std::move(processes));
    return messenger;
  }
  static Membership membership(int size) {
    Membership group{GroupId{100}, "test", std::vector<Rank>(size)};
    std::iota(group.members.begin(), group.members.end(), 0);
    return group;
  }

  void on_message(MemberIndex /*member*/, MessageKind /*kind*/, Reader& /*body*/) override {}
  void on_error() override {}
  uint64_t finished_calls() const override { return 0; }
  bool is_finishing(uint64_t /*calls*/) const override { return false; }
  IssuedCalls issued_calls() const override { return {}; }
  uint64_t latest_success() const override { return 0; }
  bool waits_beyond(MemberIndex /*member*/, const IssuedCalls& /*calls*/) const override {
    return false;
  }
};

// An engine that runs nothing. It is a base class so that it outlives the loop's lock.
struct IdleEngine {
  Pool pool{PoolOptions{.threads = 1}};
  Engine engine{pool};
  Trace trace;
};

// A member with all that the group layer's components need.
struct GroupMember : IdleEngine, Member {
  using Member::Member;

  GroupResolver resolver{messenger};
  GroupServices services{messenger, resolver, pool, engine, trace};
};

// Hands `component` a message from that member.
template <typename Component, typename... Extra>
void feed(Component& component, Rank from, MessageKind kind, Bytes body, const Extra&... extra) {
  Reader reader(body);
  component.on_message(from, kind, reader, extra...);
}

// Polls until the coroutine has ended or has to wait. Returns whether it has ended.
template <typename T>
bool run_until_blocked(Coroutine<T>& routine) {
  while (!routine.done() && routine.poll()) continue;
  return routine.done();
}

inline Call call_on(Operation operation, std::span<int32_t> values) {
  Call call(operation);
  call.type = DataType::int32;
  call.data = {reinterpret_cast<std::byte*>(values.data()), values.size()};
  return call;
}

inline bool has_succeeded(const std::shared_ptr<Completion>& completion) {
  return completion->done && !completion->failure;
}

}  // namespace plait::fake
