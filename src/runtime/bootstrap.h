#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "plait/context.h"
#include "runtime/routes/route.h"
#include "runtime/settings.h"
#include "runtime/ticket.h"
#include "transport/tcp/listener.h"

namespace plait {

// This process's place, from the options or else the launcher's variables. If the launcher has yet
// to be asked, the size is only the least that is possible. Throws ArgumentError.
Launch choose_launch(const ContextOptions& options);

// Finds out all that a process needs in order to apply to its job's leader. On rank 0 it offers the
// ticket for as long as it lives. The loop's lock must not be held.
class Bootstrap {
 public:
  // Throws ArgumentError if the options and the environment do not tell where the leader is.
  // Calls `on_launch`, if any, once the rank and the size are certain.
  Bootstrap(const ContextOptions& options, const Settings& settings, Seconds timeout, Loop& loop,
            Poller& poller, const std::function<void(const Launch&)>& on_launch = nullptr);

  // The job has formed. Its processes' next contexts meet elsewhere, since this one may live on.
  void mark_used() const;
  // The launcher says so, and no setting says otherwise. A broadcast may still bring other hosts.
  bool expects_one_host() const;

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
  // `job`, if any, keeps out other jobs that were given the same meeting place.
  uint64_t take_round(const std::string& meeting, const std::string& job = {});
  std::unique_ptr<Route> choose_route(const ContextOptions& options);
  std::unique_ptr<Route> launchers_route();
  [[noreturn]] void refuse_without_route() const;
  std::string local_name();
  void listen_anywhere();
  void open_tcp(std::vector<Ip> preferred, bool later);
  std::vector<Ip> likely_addresses();
  void set_key(const std::string& token);

  void meet_locally();
  void lead(bool may_span_launches);
  void follow();
  bool join_leaders_site(const Ticket& ticket, std::string& obstacle);
  bool join_from_afar(const Ticket& ticket, std::string& obstacle);

  const Settings& settings_;
  Vigil vigil_;
  Launcher launcher_;
  std::unique_ptr<Route> route_;
  std::string meeting_;  // Tells this series of contexts from others of the process.
};

}  // namespace plait
