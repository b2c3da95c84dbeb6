// The real transports and the simulator's, behind the one interface that conformance_test.cc uses.

#include "transport/test_network.h"

#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <list>
#include <thread>

#include "base/random.h"
#include "simulator/network.h"
#include "transport/shm/shm_transport.h"
#include "transport/tcp/tcp_transport.h"
#include "transport/ucx/ucx_transport.h"

namespace plait {
namespace {

constexpr Duration kWaitLimit = std::chrono::minutes(1);

// Waits for messages, as a pending call does.
class MessageWait final : private Loop::Pollable {
 public:
  MessageWait(Loop& loop, const std::function<bool()>& done) : loop_(loop), done_(done) {
    const Loop::Lock access(loop_);
    loop_.activate(*this);
  }
  ~MessageWait() override {
    const Loop::Lock access(loop_);
    loop_.remove(*this);
  }
  bool ended() const { return ended_; }

 private:
  bool poll() override { return !ended_ && done_() && !ended_.exchange(true); }
  Topics topics() const override { return kMessageTopic | kLocalTopic; }

  Loop& loop_;
  const std::function<bool()>& done_;
  std::atomic<bool> ended_{false};
};

void connect_and_send(TestProcess& process, const std::string& address, int count) {
  process.locked([&] {
    const PeerId peer = process.transport().peer(address);
    process.transport().connect(peer);
    for (int i = 0; i < count; ++i) process.send(peer, std::to_string(i));
  });
}

class RealProcess final : public TestProcess {
 public:
  RealProcess(const std::string& kind, const std::string& secret) {
    poller_.start(loop_);
    const Loop::Lock access(loop_);
    const RemoteOptions options{.key = JobKey(secret), .wants_tls = kind == "tls"};
    if (kind == "shm") {
      const std::string address = "plait-test-" + random_hex();
      transport_ = std::make_unique<ShmTransport>(loop_, poller_, doorbell_, arena_,
                                                  listen_unix(address), address, secret);
    } else if (kind == "tcp" || kind == "tls") {
      transport_ = std::make_unique<TcpTransport>(loop_, poller_, options,
                                                  TcpListener::open({.interface = "lo"}));
    } else {
      transport_ = open_ucx(loop_, poller_, options);
    }
    transport_->set_receiver(*this);
  }
  ~RealProcess() override {
    poller_.stop();
    const Loop::Lock access(loop_);
    transport_->close();
  }

  void locked(const std::function<void()>& action) override {
    const Loop::Lock access(loop_);
    action();
  }
  bool wait(const std::function<bool()>& done) override {
    Loop::Waiter waiter(loop_);
    const MessageWait message_wait(loop_, done);
    return waiter.wait([&] { return message_wait.ended(); }, loop_.now() + kWaitLimit);
  }
  // Taking the lock would turn the loop on this thread. So a Pollable checks the condition whenever
  // the loop's own thread turns it.
  bool idle_until(const std::function<bool()>& done) override {
    struct Observer final : Loop::Pollable {
      explicit Observer(const std::function<bool()>& condition) : done(condition) {}
      bool poll() override {
        if (done()) seen = true;
        return false;
      }
      Topics topics() const override { return kUrgentTopic; }
      const std::function<bool()>& done;
      std::atomic<bool> seen{false};
    } observer(done);
    locked([&] { loop_.activate(observer); });
    for (const Time end = loop_.now() + kWaitLimit; !observer.seen && loop_.now() < end;) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    const bool seen = observer.seen;
    locked([&] { loop_.remove(observer); });
    return seen;
  }
  Transport& transport() override { return *transport_; }
  std::byte* allocate_shared(size_t size_bytes) override {
    return static_cast<std::byte*>(arrays_.emplace_back(arena_->allocate(size_bytes)).get());
  }

 private:
  SystemClock clock_;
  SharedDoorbell doorbell_;
  Poller poller_;
  Loop loop_{clock_, doorbell_.get(), [this] { poller_.wake(); }};
  std::shared_ptr<Arena> arena_ = std::make_shared<Arena>();
  std::vector<std::shared_ptr<void>> arrays_;
  std::unique_ptr<Transport> transport_;
};

class RealNetwork final : public TestNetwork {
 public:
  explicit RealNetwork(std::string kind) : kind_(std::move(kind)) {}
  ~RealNetwork() override { kill_victim(); }

  TestProcess& add(const std::string& secret) override {
    return processes_.emplace_back(kind_, secret);
  }

  void start_victim(const std::string& address, int message_count) override {
    std::string words[] = {"/proc/self/exe", "victim", kind_, address,
                           std::to_string(message_count)};
    std::vector<char*> arguments;
    for (std::string& word : words) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    if (::posix_spawn(&victim_, arguments[0], nullptr, nullptr, arguments.data(), environ) != 0) {
      throw Error("cannot start the victim");
    }
  }
  void kill_victim() override {
    if (victim_ == 0) return;
    ::kill(victim_, SIGKILL);
    ::waitpid(std::exchange(victim_, 0), nullptr, 0);
  }

 private:
  const std::string kind_;
  std::list<RealProcess> processes_;
  pid_t victim_ = 0;
};

class SimulatedProcess final : public TestProcess {
 public:
  explicit SimulatedProcess(sim::SimTransport& transport) : transport_(transport) {
    transport_.set_receiver(*this);
  }

  void locked(const std::function<void()>& action) override {
    const Loop::Lock access(transport_.process().loop());
    action();
  }
  bool wait(const std::function<bool()>& done) override {
    const MessageWait message_wait(transport_.process().loop(), done);
    return idle_until([&] { return message_wait.ended(); });
  }
  bool idle_until(const std::function<bool()>& done) override {
    return transport_.process().timeline().run_until(done, kWaitLimit);
  }
  sim::SimTransport& transport() override { return transport_; }
  std::byte* allocate_shared(size_t size_bytes) override {
    return transport_.process().memory().allocate(size_bytes, true);
  }

 private:
  sim::SimTransport& transport_;
};

class SimulatedNetwork final : public TestNetwork {
 public:
  explicit SimulatedNetwork(bool remote) : remote_(remote) {}

  SimulatedProcess& add(const std::string& /*secret*/) override {
    const auto id = static_cast<int>(processes_.size());
    return processes_.emplace_back(
        network_.start(id, remote_ ? id : 0, str_format("process{}", id)));
  }
  void start_victim(const std::string& address, int message_count) override {
    victim_ = &add("");
    connect_and_send(*victim_, address, message_count);
  }
  void kill_victim() override { victim_->transport().crash(); }

 private:
  const bool remote_;
  sim::Timeline timeline_{1};
  sim::Network network_{timeline_, {}};
  std::list<SimulatedProcess> processes_;
  SimulatedProcess* victim_ = nullptr;
};

}  // namespace

std::unique_ptr<TestNetwork> TestNetwork::make(const std::string& kind) {
  if (kind.starts_with("simulated")) {
    return std::make_unique<SimulatedNetwork>(kind == "simulated_remote");
  }
  if (kind == "ucx" && !ucx_version()) return nullptr;
  return std::make_unique<RealNetwork>(kind);
}

void run_victim(const std::string& kind, const std::string& address, int message_count) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  RealProcess process(kind, "secret");
  connect_and_send(process, address, message_count);
  std::this_thread::sleep_for(2 * kWaitLimit);
}

}  // namespace plait
