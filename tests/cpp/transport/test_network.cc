#include "transport/station.h"

#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <list>
#include <thread>

#include "simulator/network.h"
#include "transport/shm/shm_transport.h"
#include "transport/tcp/tcp_transport.h"
#include "transport/ucx/ucx_transport.h"

namespace plait {
namespace {

constexpr Duration kPatience = std::chrono::minutes(1);

// Waits for messages, as a pending call does.
class Awaiting final : private Loop::Client {
 public:
  Awaiting(Loop& loop, const std::function<bool()>& done) : loop_(loop), done_(done) {
    const Loop::Access access(loop_);
    loop_.activate(*this);
  }
  ~Awaiting() override {
    const Loop::Access access(loop_);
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

void speak_last_words(Station& station, const std::string& address, int count) {
  station.locked([&] {
    const PeerId peer = station.transport().peer(address);
    station.transport().connect(peer);
    for (int i = 0; i < count; ++i) station.send(peer, std::to_string(i));
  });
}

class RealStation final : public Station {
 public:
  RealStation(const std::string& kind, const std::string& secret) {
    poller_.start(loop_);
    const Loop::Access access(loop_);
    const RemoteOptions options{Key(secret)};
    if (kind == "shm") {
      const std::string address = "plait-test-" + random_hex();
      transport_ = std::make_unique<ShmTransport>(loop_, poller_, doorbell_, arena_,
                                                  listen_unix(address), address, secret);
    } else if (kind == "tcp") {
      transport_ = std::make_unique<TcpTransport>(loop_, poller_, options,
                                                  TcpListener::open({.interface = "lo"}));
    } else {
      transport_ = open_ucx(loop_, poller_, options);
    }
    transport_->set_receiver(*this);
  }
  ~RealStation() override {
    poller_.stop();
    const Loop::Access access(loop_);
    transport_->close();
  }

  void locked(const std::function<void()>& action) override {
    const Loop::Access access(loop_);
    action();
  }
  bool wait(const std::function<bool()>& done) override {
    Loop::Waiter waiter(loop_);
    const Awaiting awaiting(loop_, done);
    return waiter.wait([&] { return awaiting.ended(); }, loop_.now() + kPatience);
  }
  // Taking the lock would turn the loop, so a client that asks for no wake-up looks instead.
  bool idle_until(const std::function<bool()>& done) override {
    struct Observer final : Loop::Client {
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
    for (const Time end = loop_.now() + kPatience; !observer.seen && loop_.now() < end;) {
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

class RealGround final : public Ground {
 public:
  explicit RealGround(std::string kind) : kind_(std::move(kind)) {}
  ~RealGround() override { kill_victim(); }

  Station& add(const std::string& secret) override { return stations_.emplace_back(kind_, secret); }

  void start_victim(const std::string& address, int last_words) override {
    std::string words[] = {"/proc/self/exe", "victim", kind_, address, std::to_string(last_words)};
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
  std::list<RealStation> stations_;
  pid_t victim_ = 0;
};

class SimulatedStation final : public Station {
 public:
  explicit SimulatedStation(sim::SimTransport& transport) : transport_(transport) {
    transport_.set_receiver(*this);
  }

  void locked(const std::function<void()>& action) override {
    const Loop::Access access(transport_.process().loop());
    action();
  }
  bool wait(const std::function<bool()>& done) override {
    const Awaiting awaiting(transport_.process().loop(), done);
    return idle_until([&] { return awaiting.ended(); });
  }
  bool idle_until(const std::function<bool()>& done) override {
    return transport_.process().timeline().run_until(done, kPatience);
  }
  sim::SimTransport& transport() override { return transport_; }
  std::byte* allocate_shared(size_t size_bytes) override {
    return transport_.process().memory().allocate(size_bytes, true);
  }

 private:
  sim::SimTransport& transport_;
};

class SimulatedGround final : public Ground {
 public:
  explicit SimulatedGround(bool remote) : remote_(remote) {}

  SimulatedStation& add(const std::string& /*secret*/) override {
    const auto id = static_cast<int>(stations_.size());
    return stations_.emplace_back(network_.start(id, remote_ ? id : 0, concat("process", id)));
  }
  void start_victim(const std::string& address, int last_words) override {
    victim_ = &add("");
    speak_last_words(*victim_, address, last_words);
  }
  void kill_victim() override { victim_->transport().crash(); }

 private:
  const bool remote_;
  sim::Timeline timeline_{1};
  sim::Network network_{timeline_, {}};
  std::list<SimulatedStation> stations_;
  SimulatedStation* victim_ = nullptr;
};

}  // namespace

std::unique_ptr<Ground> Ground::make(const std::string& kind) {
  if (kind.starts_with("simulated")) {
    return std::make_unique<SimulatedGround>(kind == "simulated_remote");
  }
  if (kind == "ucx" && !ucx_version()) return nullptr;
  return std::make_unique<RealGround>(kind);
}

void be_victim(const std::string& kind, const std::string& address, int last_words) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  RealStation station(kind, "secret");
  speak_last_words(station, address, last_words);
  std::this_thread::sleep_for(2 * kPatience);
}

}  // namespace plait
