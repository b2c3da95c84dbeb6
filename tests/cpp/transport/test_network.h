#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "transport/transport.h"

namespace plait {

// One end of a transport under test, with a record of the messages and disconnects that it has had.
// It stands for a process, but all of them live in the test's own.
class TestProcess : public Transport::Receiver {
 public:
  struct Disconnect {
    PeerId peer;
    DisconnectCause cause;
    size_t after_messages;
  };

  // Runs `action` under the loop's lock, which guards the transport and the records.
  virtual void locked(const std::function<void()>& action) = 0;
  // Turns the loop, as a caller that waits for messages, until `done` holds under its lock.
  // False after a minute.
  virtual bool wait(const std::function<bool()>& done) = 0;
  // The same, but only the loop's own thread turns it.
  virtual bool idle_until(const std::function<bool()>& done) = 0;
  virtual Transport& transport() = 0;
  // Memory that a window can locate.
  virtual std::byte* allocate_shared(size_t size_bytes) = 0;

  void on_message(PeerId peer, Bytes message) override {
    const std::string text(reinterpret_cast<const char*>(message.data()), message.size());
    if (text == "malformed") throw Error("malformed message");
    misaligned |= reinterpret_cast<uintptr_t>(message.data()) % 8 != 0 && !message.empty();
    senders.push_back(peer);
    messages.push_back(text);
    if (text == "ping") send(peer, "pong");
  }
  void on_lost(PeerId peer, DisconnectCause cause, const std::string& /*detail*/) override {
    disconnects.push_back({peer, cause, messages.size()});
  }

  // Needs the lock.
  void send(PeerId peer, std::string_view text) {
    const Bytes pieces[] = {std::as_bytes(std::span(text))};
    transport().send(peer, pieces, Urgency::urgent);
  }

  std::vector<std::string> messages;
  std::vector<PeerId> senders;
  std::vector<Disconnect> disconnects;
  bool misaligned = false;
};

// Makes and owns the TestProcesses of one test, on one kind of transport.
class TestNetwork {
 public:
  // "shm", "tcp", "tls", "ucx", "simulated_shm" or "simulated_remote". Null if it is not available.
  static std::unique_ptr<TestNetwork> make(const std::string& kind);

  virtual ~TestNetwork() = default;
  virtual TestProcess& add(const std::string& secret = "secret") = 0;

  // Starts a victim: a process that connects to `address`, sends that many messages and waits to be
  // killed.
  virtual void start_victim(const std::string& address, int message_count) = 0;
  virtual void kill_victim() = 0;
};

// The main function of such a process.
void run_victim(const std::string& kind, const std::string& address, int message_count);

}  // namespace plait
