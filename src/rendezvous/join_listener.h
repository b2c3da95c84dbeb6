#pragma once

#include <atomic>
#include <list>
#include <string>
#include <vector>

#include "base/poller.h"
#include "rendezvous/join_address.h"
#include "rendezvous/join_connection.h"

namespace plait {

// A member's sockets for newcomers. It authenticates them, and keeps their connections until the
// job grows. The loop's thread serves it. The event loop's lock guards it, and whoever constructs
// or destroys it holds that lock.
class JoinListener {
 public:
  // Borrows `poller` and `waiting`, in which it keeps the number of newcomers that have
  // applied. `interface` is PLAIT_IFNAME. Throws Error if the port cannot be opened.
  JoinListener(Poller& poller, const JoinAddress& address, const std::string& interface,
               uint32_t protocol_version, std::atomic<int>& waiting);
  JoinListener(const JoinListener&) = delete;
  JoinListener& operator=(const JoinListener&) = delete;
  ~JoinListener();

  // Hands over those that have applied, in the order of their arrival and one connection for each.
  // A newcomer whose connection is closed without an offer applies again.
  std::vector<JoinConnection> take_applicants();

 private:
  using Connections = std::list<JoinConnection>;

  void accept_tcp();
  void add(Fd socket);
  void on_readable(Connections::iterator connection);
  void on_application(Connections::iterator connection);
  void drop(Connections& list, Connections::iterator connection);

  Poller& poller_;
  const JobKey key_;
  const bool wants_tls_;
  const uint32_t protocol_version_;
  std::atomic<int>& waiting_;
  Fd unix_listener_;  // Empty if all slots are taken.
  Fd tcp_listener_;
  Connections incoming_;  // The oldest first.
  Connections applicants_;
};

}  // namespace plait
