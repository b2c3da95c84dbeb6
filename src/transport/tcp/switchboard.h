#pragma once

#include <list>
#include <map>
#include <string>
#include <vector>

#include "transport/remote.h"
#include "transport/tcp/handshake.h"
#include "transport/tcp/listener.h"

namespace plait {

// Makes connections, at most one for a pair, and hands them over once both sides have proven the
// key. It works on the loop's own thread, under the loop's lock.
//
// An owner may want a second connection for each pair, the monitor, which carries nothing. The
// dialler opens it under the complement of its id, once the first has been accepted.
class Switchboard {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    // Whether it has, or had, a connection with that process.
    virtual bool has_met(uint64_t id) const = 0;
    virtual void on_connected(uint64_t id, Fd socket) = 0;
    virtual void on_not_connected(uint64_t id, Loss loss, const std::string& detail) = 0;
    virtual bool wants_monitors() const { return false; }
    // Comes after on_connected(), or not at all if it cannot be made.
    virtual void on_monitor(uint64_t /*id*/, Fd /*socket*/) {}
  };

  Switchboard(Loop& loop, Poller& poller, const RemoteOptions& options, TcpListener listener,
              Owner& owner);
  Switchboard(const Switchboard&) = delete;
  Switchboard& operator=(const Switchboard&) = delete;
  ~Switchboard();

  void listen();
  // The owner hears the outcome later.
  void dial(const Endpoint& endpoint);
  // "tried 10.0.0.1:80: Connection refused", while that process is being dialled.
  std::string describe_call(uint64_t id) const;

 private:
  struct Greeting {
    Fd socket;
    Handshake handshake;
    size_t ip_index = 0;  // Of a call's.
    Time since = {};
  };
  // Tries a peer's addresses in turn, without waiting long for one before it starts the next.
  struct Call {
    Endpoint endpoint;
    std::vector<std::string> outcomes;  // By address.
    std::list<Greeting> attempts = {};
    size_t next_ip = 0;
    Time last_start = {};
    Time last_sign_of_life = {};
    bool refused = false;
    bool interrupted = false;  // In this round the peer was busy, or hung up.
    int interruptions = 0;
    // Once a connection is accepted, the one attempt is for the monitor. The owner gets the
    // connection when that has ended, so that no data is sent without a monitor, or after a while.
    bool accepted = false;
    Fd connection = {};
  };

  int converse(Greeting& greeting);
  void hang_up(std::list<Greeting>& greetings, std::list<Greeting>::iterator greeting);
  void on_timer();
  void keep_time();

  void accept_some();
  void hear_stranger(std::list<Greeting>::iterator stranger);
  bool yields_to(uint64_t id) const;

  void start_attempts(Call& call);
  bool start_attempt(Call& call, size_t ip_index, uint64_t own_id);
  void hear_attempt(Call& call, std::list<Greeting>::iterator attempt);
  void on_accepted(Call& call, std::list<Greeting>::iterator attempt);
  void finish(Call& call, Fd monitor);
  void abandon_attempts(Call& call);
  void advance(Call& call);
  void give_up(Call& call, Loss loss);
  void end_call(uint64_t id);

  Loop& loop_;
  Poller& poller_;
  const RemoteOptions& options_;
  TcpListener listener_;
  Owner& owner_;
  Fd timer_ = create_timer();
  bool timing_ = false;
  bool listening_ = false;
  std::list<Greeting> strangers_;  // The oldest first.
  std::map<uint64_t, Call> calls_;
};

}  // namespace plait
