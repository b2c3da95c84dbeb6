#pragma once

#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "rendezvous/join_address.h"
#include "rendezvous/join_connection.h"
#include "transport/tcp/ip.h"

namespace plait {

// Looks for the members of a running job, on this host and at the given addresses, and applies to
// those that answer. Any one member may be stopped, or left out of the job without knowing it. So
// it dials each host again and again, and reaches another of its members each time.
//
// It belongs to one thread. Only wait() blocks.
class JoinDialler {
 public:
  // In ascending order of what it takes to be sure that there is no job.
  enum class Presence : uint8_t {
    absent,   // Every address refuses.
    unknown,  // An address is silent, so the job may run there.
    present,  // A member answers.
  };
  struct Admitted {
    JoinOffer offer;
    JoinConnection connection;  // Either side closes it when it gives up on the offer.
  };

  // Borrows `address`. Unless it `applies`, it only looks.
  JoinDialler(const JoinAddress& address, uint32_t protocol_version, bool applies,
              std::optional<Rank> launch_rank = std::nullopt);

  // Replaces the addresses of other hosts.
  void set_ips(const std::vector<Ip>& ips);
  // Dials where that is due, and reads what has come. Throws MismatchError if a member has another
  // secret, PLAIT_TLS or protocol version.
  std::optional<Admitted> advance(Time now);
  // Until advance() may have something to do, but at most `longest`.
  void wait(Duration longest) const;

  Presence presence() const;
  // Every address must refuse anew for the job to count as absent.
  void forget_refusals();
  // What each address has answered, for messages.
  std::string describe() const;

 private:
  struct Dial {
    JoinConnection connection;
    Time since;
    bool answered = false;  // A member of the right version has.
  };
  struct Host {
    std::optional<Ip> ip;        // Nothing for this host's Unix sockets.
    std::list<Dial> dials = {};  // The oldest first.
    Time next_dial = {};
    int refusals = 0;  // In a row.
    std::string outcome = "no answer";
  };

  static Presence presence(const Host& host);
  Duration retry_period() const;
  std::string name(const Host& host) const;
  void dial(Host& host, Time now);
  Fd connect_locally();
  void on_error(Host& host, int error) const;
  // Returns whether to keep the connection.
  bool advance(Host& host, Dial& dial, Time now) const;

  const JoinAddress& address_;
  const uint32_t protocol_version_;
  const bool applies_;
  const uint64_t id_;
  std::list<Host> hosts_{1};
  int next_slot_ = 0;
};

}  // namespace plait
