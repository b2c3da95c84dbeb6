#pragma once

#include <memory>
#include <optional>
#include <string>

#include "plait/context.h"
#include "runtime/routes/route.h"
#include "runtime/settings.h"
#include "runtime/ticket.h"
#include "transport/tcp/listener.h"

namespace plait {

// This process's place, from the options or else the launcher. Throws ArgumentError.
Launch choose_launch(const ContextOptions& options);

// Finds out all that a process needs in order to apply to its job's leader. On rank 0 it offers the
// ticket for as long as it lives. The loop's lock must not be held.
class Bootstrap {
 public:
  // Throws ArgumentError if the options and the environment do not tell where the leader is.
  Bootstrap(const ContextOptions& options, const Settings& settings, Seconds timeout, Loop& loop,
            Poller& poller);

  // The job has formed. Its processes' next contexts meet elsewhere, since this one may live on.
  void mark_used() const;

  Launch launch;
  Key key;
  Fd listener;
  std::string address;
  std::optional<TcpListener> tcp;  // Nothing in a job that stays on one host.
  uint64_t site = 0;
  // Of the leader, or of this site's gateway.
  std::string leader_address;
  // Where this rank reaches rank 0's host.
  std::string leader_ip = "127.0.0.1";

 private:
  uint64_t take_round(const std::string& meeting);
  std::unique_ptr<Route> choose_route(const ContextOptions& options);
  std::unique_ptr<Route> launchers_route();
  std::string local_name();
  void listen_anywhere();
  void open_tcp(std::vector<Ip> preferred, bool later);
  std::vector<Ip> likely_addresses() const;
  void set_key(const std::string& token);

  void meet_locally();
  void lead();
  void follow();
  bool join_leaders_site(const Ticket& ticket, std::string& obstacle);
  bool join_from_afar(const Ticket& ticket, std::string& obstacle);

  const Settings& settings_;
  Vigil vigil_;
  std::unique_ptr<Route> route_;
  bool launchers_job_ = false;  // The rank and size are those that the launcher gave.
  std::string meeting_;         // Tells this series of contexts from others of the process.
};

}  // namespace plait
