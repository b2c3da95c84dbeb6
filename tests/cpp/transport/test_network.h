#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "transport/transport.h"

namespace plait {

// One process's end of a transport under test, with a record of what it has heard.
class Station : public Transport::Receiver {
 public:
  struct Lost {
    PeerId peer;
    Loss loss;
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
  void on_lost(PeerId peer, Loss loss, const std::string& /*detail*/) override {
    losses.push_back({peer, loss, messages.size()});
  }

  // Needs the lock.
  void send(PeerId peer, std::string_view text) {
    const Bytes pieces[] = {std::as_bytes(std::span(text))};
    transport().send(peer, pieces, Urgency::urgent);
  }

  std::vector<std::string> messages;
  std::vector<PeerId> senders;
  std::vector<Lost> losses;
  bool misaligned = false;
};

// Where the stations of one test live.
class Ground {
 public:
  // "shm", "tcp", "ucx", "simulated_shm" or "simulated_remote". Null if it is not available.
  static std::unique_ptr<Ground> make(const std::string& kind);

  virtual ~Ground() = default;
  virtual Station& add(const std::string& secret = "secret") = 0;

  // Starts a process that connects to `address`, sends so many messages and waits to be killed.
  virtual void start_victim(const std::string& address, int last_words) = 0;
  virtual void kill_victim() = 0;
};

// The main function of such a process.
void be_victim(const std::string& kind, const std::string& address, int last_words);

}  // namespace plait
