#pragma once

#include <utility>

#include "base/hash.h"
#include "rendezvous/rendezvous.h"
#include "transport/tcp/connector.h"

namespace plait {

// Rank 0 listens on a TCP port that all ranks know (PLAIT_LEADER, or one that is derived from the
// launcher's variables), and sends its BootstrapInfo to whoever proves, in the Connector's
// handshake, that it has `secret`. On rank 0 the loop's thread accepts the connections, and the
// event loop's lock guards `info_` and `connector_`.
class LeaderPortRendezvous final : public Rendezvous, private Connector::Owner {
 public:
  LeaderPortRendezvous(BootstrapWaiter& waiter, HostPort leader, const std::string& secret,
                       uint64_t generation)
      : waiter_(waiter),
        leader_(std::move(leader)),
        options_(waiter.remote_options(JobKey(secret))),
        id_(hash_mix(hash_text("leader"), generation)) {}
  ~LeaderPortRendezvous() override {
    const Loop::Lock lock(waiter_.loop());
    connector_.reset();
  }

  void publish(const std::string& info) override {
    waiter_.loop().locked([&] { listen(info); });
  }
  // Rank 0 need not be running yet, and its host's name need not resolve yet.
  std::optional<std::string> try_fetch(std::string& detail) override {
    return try_fetch_from(leader_ips(), detail, /*give_up=*/nullptr);
  }

  // As publish(), for a caller that holds the loop's lock.
  void listen(const std::string& info) {
    waiter_.loop().assert_held();
    info_ = info;
    TcpListener listener = TcpListener::open({.port = leader_.port});
    listener.endpoint.id = id_;
    connector_.emplace(waiter_.loop(), waiter_.poller(), options_, std::move(listener),
                       static_cast<Owner&>(*this));
  }

  std::vector<Ip> leader_ips() const { return waiter_.resolve(leader_.host); }

  // As try_fetch(), but stops dialling once `give_up`, if any, returns true.
  std::optional<std::string> try_fetch_from(const std::vector<Ip>& ips, std::string& detail,
                                            const std::function<bool()>& give_up) {
    detail = "the host name " + quote(leader_.host) + " resolves to nothing";
    if (ips.empty()) return std::nullopt;
    const DialResult result = waiter_.dial({id_, leader_.port, ips}, options_.key, give_up);
    detail = result.socket.fd ? "it has not sent its ticket" : result.detail;
    return receive_info(waiter_, result.socket, detail);
  }

 private:
  void on_connected(uint64_t /*id*/, AuthenticatedSocket socket) override {
    send_info(socket, info_);
  }

  BootstrapWaiter& waiter_;
  const HostPort leader_;
  const RemoteOptions options_;
  // Rank 0's id in the handshake. All ranks compute it from the generation (see rendezvous.h), so
  // the rank 0 of an earlier context or another job does not match.
  const uint64_t id_;
  std::string info_;
  std::optional<Connector> connector_;
};

}  // namespace plait
