#pragma once

#include <memory>
#include <optional>
#include <string>

#include "plait/context.h"
#include "rendezvous/network_settings.h"
#include "rendezvous/rendezvous.h"
#include "transport/tcp/listener.h"

namespace plait {

// This process's rank and the job's size, from the options or else the launcher's variables. If the
// launcher has yet to be asked, the size is only a lower bound. Throws ArgumentError.
Launch choose_launch(const ContextOptions& options);

// The first step of joining a job. The constructor blocks until it has found rank 0 (the leader)
// and the job's key, and has opened this process's listening sockets. The public fields hold the
// results. Rank 0 keeps publishing its BootstrapInfo for as long as this object lives.
//
// Only the thread that starts the job uses it. That thread must not hold the event loop's lock
// while it constructs or destroys one.
class Bootstrap {
 public:
  // Borrows `settings`, `loop` and `poller`. Throws ArgumentError if the options and the
  // environment do not tell where rank 0 is. A job that grows knows its `spread`, and then no
  // launcher is asked. Rank 0 publishes those of its addresses first that are `preferred`.
  Bootstrap(const ContextOptions& options, const NetworkSettings& settings, Seconds timeout,
            Loop& loop, Poller& poller, std::optional<Launch::Spread> spread,
            std::vector<Ip> preferred);

  // Call it once all ranks have joined. Makes the next plait::Context of this process use other
  // socket names and ids, since the present one may still exist then.
  void mark_job_formed() const;
  // Whether the launcher reports one host and no setting contradicts it. A broadcast function may
  // still bring other hosts.
  bool expects_one_host() const;

  Launch launch;
  JobKey key;
  Fd listener;                     // A Unix socket, for the ranks of this host.
  std::string address;             // Its name.
  std::optional<TcpListener> tcp;  // Nothing in a job that stays on one host.
  // 0 on rank 0's host, else this process's rank. A gateway (see below) replaces it with its own
  // value when it relays an application, so that all ranks of a host end up with one id.
  uint64_t host_id = 0;
  // Where to apply for admission: at rank 0, or at the gateway, which is the one rank that talks to
  // rank 0 for all ranks of another host.
  std::string leader_address;
  // The IP address at which this rank reaches rank 0's host.
  std::string leader_ip = "127.0.0.1";

 private:
  // A series is the contexts that this process makes, one after another, through one meeting place,
  // such as a port or a file, which `series` names.
  // Records `series` as this context's, and returns the context's generation (see Rendezvous).
  // `job`, if any, keeps apart the jobs that were given the same meeting place.
  uint64_t select_series(const std::string& series, const std::string& job = {});
  std::unique_ptr<Rendezvous> choose_rendezvous(const ContextOptions& options);
  std::unique_ptr<Rendezvous> launcher_rendezvous();
  [[noreturn]] void throw_no_rendezvous() const;
  std::string local_name();
  void listen_on_random_name();
  void open_tcp(std::vector<Ip> preferred, bool deferred);
  std::vector<Ip> likely_addresses();
  void set_key(const std::string& token);

  void start_without_rendezvous();
  void start_as_leader(bool may_span_launches);
  void start_as_follower();
  std::string fetch_info();
  bool join_on_leader_host(const BootstrapInfo& info, std::string& reason);
  bool join_from_other_host(const BootstrapInfo& info, std::string& reason);

  const NetworkSettings& settings_;
  const std::vector<Ip> preferred_;
  BootstrapWaiter waiter_;
  Launcher launcher_;
  std::unique_ptr<Rendezvous> rendezvous_;
  std::string series_;
};

}  // namespace plait
