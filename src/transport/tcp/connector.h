#pragma once

#include <list>
#include <map>
#include <string>
#include <vector>

#include "transport/remote_transport.h"
#include "transport/tcp/handshake.h"
#include "transport/tcp/listener.h"

namespace plait {

// Dials and accepts TCP connections, at most one for each pair of processes, and hands them to its
// owner once the Handshake has authenticated both sides. Processes are known by the id of their
// Endpoint. Callers hold the event loop's lock, and the owner is called with it held, on the loop's
// thread.
//
// An owner may want a second connection for each pair, the monitor, which carries no data (see
// TcpTransport). The dialler opens it once the first is accepted, and marks it by giving the
// bitwise complement of its own id in the handshake.
class Connector {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    // Whether the owner has, or had, a connection with that process. If so, that process's next
    // handshake is answered with `busy`.
    virtual bool was_connected(uint64_t /*id*/) const { return false; }
    virtual void on_connected(uint64_t id, AuthenticatedSocket socket) = 0;
    virtual void on_dial_failed(uint64_t /*id*/, DisconnectCause, const std::string& /*detail*/) {}
    virtual bool wants_monitors() const { return false; }
    // Follows on_connected(), unless the monitor cannot be made.
    virtual void on_monitor(uint64_t /*id*/, Fd /*socket*/) {}
  };

  // Borrows all arguments but `listener`.
  Connector(Loop& loop, Poller& poller, const RemoteOptions& options, TcpListener listener,
            Owner& owner);
  Connector(const Connector&) = delete;
  Connector& operator=(const Connector&) = delete;
  ~Connector();

  // Starts to accept connections on a listener that was opened as deferred.
  void listen();
  // The owner gets on_connected() or on_dial_failed() later.
  void dial(const Endpoint& endpoint);
  // Such as "tried 10.0.0.1:80: Connection refused". Empty unless that process is being dialled.
  std::string describe_dial(uint64_t id) const;

 private:
  // A socket whose handshake has not finished.
  struct PendingHandshake {
    Fd socket;
    Handshake handshake;
    size_t ip_index = 0;  // Of an outgoing one: its index in Endpoint::ips.
    Time since = {};      // Of an incoming one: when it was accepted.
  };
  using Handshakes = std::list<PendingHandshake>;
  // The effort to connect to one process. Each round tries its addresses in turn, and starts the
  // next attempt without waiting long for the one before.
  struct Dial {
    Endpoint endpoint;
    std::vector<std::string> outcomes;  // The latest result of each address, for errors.
    Handshakes attempts = {};
    size_t next_ip = 0;
    Time last_start = {};      // Of the latest attempt.
    Time last_heard = {};      // When the peer's host last sent anything.
    bool refused = false;      // In this round, an address refused the connection or the key.
    bool interrupted = false;  // In this round, the peer was busy or closed the connection.
    int interruptions = 0;     // How many rounds were interrupted.
    // Once the peer has accepted a connection, the only attempt is that for the monitor.
    // `connection` is withheld from the owner until that attempt ends, so that no data is sent
    // without a monitor, but for at most a second.
    bool accepted = false;
    AuthenticatedSocket connection = {};
  };

  int step_handshake(PendingHandshake& pending);
  // Stops watching the socket, and returns it.
  AuthenticatedSocket remove(Handshakes& list, Handshakes::iterator pending);
  void on_timer();
  void start_timer();

  void accept_some();
  void on_incoming_readable(Handshakes::iterator incoming);
  bool yields_to(uint64_t id) const;

  void start_attempts(Dial& dial);
  bool start_attempt(Dial& dial, size_t ip_index, uint64_t own_id);
  void on_attempt_readable(Dial& dial, Handshakes::iterator attempt);
  void on_accepted(Dial& dial, Handshakes::iterator attempt);
  void finish(Dial& dial, Fd monitor);
  void abandon_attempts(Dial& dial);
  void advance(Dial& dial);
  void give_up(Dial& dial, DisconnectCause cause);
  void end_dial(uint64_t id);

  Loop& loop_;
  Poller& poller_;
  const RemoteOptions& options_;
  TcpListener listener_;
  Owner& owner_;
  Fd timer_ = create_timer();
  bool timer_running_ = false;
  bool listening_ = false;
  Handshakes incoming_;             // The oldest first.
  std::map<uint64_t, Dial> dials_;  // By Endpoint::id.
};

}  // namespace plait
