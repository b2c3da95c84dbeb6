#pragma once

#include <algorithm>

#include "rendezvous/leader_port_rendezvous.h"
#include "rendezvous/unix_socket_rendezvous.h"

namespace plait {

// For a job whose launcher tells only rank 0's host, in MASTER_ADDR. Ranks on that host fetch rank
// 0's BootstrapInfo from a Unix socket, and the others from a TCP port. Unless `has_other_hosts`
// says that such ranks are certain, the port opens only if the start takes over a second. The
// loop's thread then opens it, under the event loop's lock; the rest runs on the thread that starts
// the job.
class MasterAddrRendezvous final : public Rendezvous {
 public:
  MasterAddrRendezvous(BootstrapWaiter& waiter, const std::string& socket_name,
                       const HostPort& leader, const std::string& secret, uint64_t generation,
                       bool has_other_hosts)
      : waiter_(waiter),
        local_(waiter, socket_name),
        remote_(waiter, leader, secret, generation),
        has_other_hosts_(has_other_hosts) {}
  ~MasterAddrRendezvous() override {
    const Loop::Lock lock(waiter_.loop());
    waiter_.poller().unwatch(timer_);
  }

  void publish(const std::string& info) override {
    local_.publish(info);
    if (has_other_hosts_) return remote_.publish(info);
    const auto on_timer = [this, info] {
      if (take_timer(timer_)) open_port(info);
    };
    set_timer(timer_, kWaitForLocalRanks);
    waiter_.loop().locked([&] { waiter_.poller().watch(timer_, on_timer); });
  }

  std::optional<std::string> try_fetch(std::string& detail) override {
    std::optional<std::string> info = local_.try_fetch(detail);
    if (info) return info;
    const std::vector<Ip> ips = remote_.leader_ips();
    // On rank 0's host the port adds nothing, and might be that of another user's job.
    if (std::ranges::any_of(ips, is_this_host)) return std::nullopt;
    // A dial can take long, and meanwhile rank 0 may appear on this host after all.
    const auto found_locally = [&] {
      std::string ignored;
      return (info = local_.try_fetch(ignored)).has_value();
    };
    if (auto remote_info = remote_.try_fetch_from(ips, detail, found_locally)) return remote_info;
    detail += "; MASTER_ADDR must name rank 0's host on all ranks, or else set PLAIT_LEADER";
    return info;
  }

 private:
  static constexpr Duration kWaitForLocalRanks = std::chrono::seconds(1);

  static bool is_this_host(const Ip& ip) { return ip.is_loopback() || source_for(ip) == ip; }

  void open_port(const std::string& info) {
    set_timer(timer_, Duration::zero());
    try {
      remote_.listen(info);
    } catch (const Error& error) {
      // Only a warning, since the missing ranks may yet turn out to be on this host.
      warn("starting the job: ranks on other hosts cannot join (" + Failure::from(error).text +
           "); if there are any, set PLAIT_LEADER and PLAIT_SECRET");
    }
  }

  BootstrapWaiter& waiter_;
  UnixSocketRendezvous local_;
  LeaderPortRendezvous remote_;
  const bool has_other_hosts_;
  const Fd timer_ = create_timer();
};

}  // namespace plait
