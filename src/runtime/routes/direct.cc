// The routes on which rank 0 itself hands out the ticket.

#include <algorithm>
#include <utility>

#include "base/failure.h"
#include "base/hash.h"
#include "runtime/routes/route.h"
#include "runtime/ticket.h"
#include "transport/shm/unix_socket.h"
#include "transport/tcp/switchboard.h"

namespace plait {
namespace {

// A ticket always fits in a new connection's buffer. If the caller has gone, so be it.
void hand_out(const Fd& socket, const std::string& ticket) {
  ::send(socket.get(), ticket.data(), ticket.size(), MSG_NOSIGNAL);
}

std::string read_to_end(Vigil& vigil, const Fd& socket, const std::string& detail) {
  std::string text;
  while (text.size() <= Ticket::kMaxBytes) {
    const std::string more = vigil.read_some(socket.get(), Ticket::kMaxBytes, detail);
    if (more.empty()) break;
    text += more;
  }
  return text;
}

class BroadcastRoute final : public Route {
 public:
  BroadcastRoute(Vigil& vigil, std::function<std::string(const std::string&)> broadcast)
      : vigil_(vigil), broadcast_(std::move(broadcast)) {}

  void offer(const std::string& ticket) override {
    if (const std::string answer = exchange(ticket); answer != ticket) refuse(answer);
  }
  std::string fetch() override {
    std::string answer = exchange(kPlaceholder);
    if (!Ticket::parse(answer)) refuse(answer);
    return answer;
  }

 private:
  static constexpr const char* kPlaceholder = "plait: not rank 0";

  [[noreturn]] static void refuse(const std::string& answer) {
    throw ArgumentError(
        concat("broadcast must return the text that rank 0 passed to it, not ",
               answer == kPlaceholder ? "this rank's own" : quote(shorten(answer, 100))));
  }

  std::string exchange(const std::string& text) const {
    std::string answer;
    vigil_.call_program("the broadcast function", [&] { answer = broadcast_(text); });
    return answer;
  }

  Vigil& vigil_;
  const std::function<std::string(const std::string&)> broadcast_;
};

class LocalRoute final : public Route {
 public:
  LocalRoute(Vigil& vigil, std::string name) : vigil_(vigil), name_(std::move(name)) {}
  ~LocalRoute() override {
    const Loop::Access access(vigil_.loop());
    vigil_.poller().unwatch(listener_);
  }

  void offer(const std::string& ticket) override {
    listener_ = listen_unix(name_);
    if (!listener_) throw MismatchError("cannot start the job: it has another rank 0 already");
    const auto answer_all = [this, ticket] {
      while (const Fd socket = accept_unix(listener_)) hand_out(socket, ticket);
    };
    vigil_.loop().locked([&] { vigil_.poller().watch_listener(listener_, answer_all); });
  }

  std::string fetch() override {
    for (std::string detail;; vigil_.pause(detail)) {
      if (std::string ticket = try_fetch(detail); !ticket.empty()) return ticket;
    }
  }

  // Empty if there is no ticket yet; then `detail` says why.
  std::string try_fetch(std::string& detail) {
    Fd socket;
    try {
      socket = connect_unix(name_);
    } catch (const Error& error) {
      detail = Failure::from(error).text;
      return {};
    }
    detail = "Unix socket @" + name_ + " does not answer";
    return socket ? read_to_end(vigil_, socket, detail) : "";
  }

 private:
  Vigil& vigil_;
  const std::string name_;
  Fd listener_;
};

class LeaderRoute final : public Route, private Switchboard::Owner {
 public:
  LeaderRoute(Vigil& vigil, HostPort leader, const std::string& secret, uint64_t round)
      : vigil_(vigil),
        leader_(std::move(leader)),
        options_{Key(secret), vigil.host_timeout()},
        id_(hash_mix(hash_text("leader"), round)) {}
  ~LeaderRoute() override {
    const Loop::Access access(vigil_.loop());
    switchboard_.reset();
  }

  void offer(const std::string& ticket) override {
    vigil_.loop().locked([&] { listen(ticket); });
  }

  // Neither rank 0 nor its host's name need exist yet.
  std::string fetch() override {
    for (std::string detail;; vigil_.pause(detail)) {
      if (std::string ticket = try_fetch(leader_ips(), detail); !ticket.empty()) return ticket;
    }
  }

  void listen(const std::string& ticket) {
    vigil_.loop().assert_held();
    ticket_ = ticket;
    TcpListener listener = TcpListener::open({.port = leader_.port});
    listener.endpoint.id = id_;
    switchboard_.emplace(vigil_.loop(), vigil_.poller(), options_, std::move(listener),
                         static_cast<Owner&>(*this));
  }

  std::vector<Ip> leader_ips() const { return vigil_.resolve(leader_.host); }

  // Empty if there is no ticket yet, or `obsolete` says so; then `detail` says why.
  std::string try_fetch(const std::vector<Ip>& ips, std::string& detail,
                        const std::function<bool()>& obsolete = nullptr) {
    detail = "the host name " + quote(leader_.host) + " resolves to nothing";
    if (ips.empty()) return {};
    const Knock knock = vigil_.knock({id_, leader_.port, ips}, options_.key, obsolete);
    if (knock.denied()) {
      throw MismatchError("cannot start the job: rank 0 refuses this rank (" + knock.detail + ')');
    }
    detail = knock.socket ? "it has not sent its ticket" : knock.detail;
    return knock.socket ? read_to_end(vigil_, knock.socket, detail) : "";
  }

 private:
  bool has_met(uint64_t /*id*/) const override { return false; }
  void on_connected(uint64_t /*id*/, Fd socket) override { hand_out(socket, ticket_); }
  void on_not_connected(uint64_t /*id*/, Loss /*loss*/, const std::string& /*detail*/) override {}

  Vigil& vigil_;
  const HostPort leader_;
  const RemoteOptions options_;
  const uint64_t id_;
  std::string ticket_;
  std::optional<Switchboard> switchboard_;
};

class MasterRoute final : public Route {
 public:
  MasterRoute(Vigil& vigil, const std::string& socket_name, const HostPort& leader,
              const std::string& secret, uint64_t round, bool has_other_hosts)
      : vigil_(vigil),
        local_(vigil, socket_name),
        remote_(vigil, leader, secret, round),
        has_other_hosts_(has_other_hosts) {}
  ~MasterRoute() override {
    const Loop::Access access(vigil_.loop());
    vigil_.poller().unwatch(timer_);
  }

  void offer(const std::string& ticket) override {
    local_.offer(ticket);
    if (has_other_hosts_) return remote_.offer(ticket);
    const auto on_timer = [this, ticket] {
      if (take_timer(timer_)) open_port(ticket);
    };
    set_timer(timer_, kWaitForLocalRanks);
    vigil_.loop().locked([&] { vigil_.poller().watch(timer_, on_timer); });
  }

  std::string fetch() override {
    std::string ticket;
    std::string local_detail;
    const auto fetch_locally = [&] { return !(ticket = local_.try_fetch(local_detail)).empty(); };
    for (std::string detail; !fetch_locally(); vigil_.pause(detail)) {
      const std::vector<Ip> ips = remote_.leader_ips();
      // On rank 0's host the port adds nothing, and might be that of another user's job.
      if (std::ranges::any_of(ips, is_this_host)) {
        detail = local_detail;
        continue;
      }
      std::string from_afar = remote_.try_fetch(ips, detail, fetch_locally);
      if (!from_afar.empty()) return from_afar;
      if (!ticket.empty()) break;
      detail += "; MASTER_ADDR must name rank 0's host on all ranks, or else set PLAIT_LEADER";
    }
    return ticket;
  }

 private:
  static constexpr Duration kWaitForLocalRanks = std::chrono::seconds(1);

  static bool is_this_host(const Ip& ip) { return ip.is_loopback() || source_for(ip) == ip; }

  void open_port(const std::string& ticket) {
    set_timer(timer_, Duration::zero());
    try {
      remote_.listen(ticket);
    } catch (const Error& error) {
      // The missing ranks may yet turn out to be on this host.
      warn(concat("starting the job: ranks on other hosts cannot join (", Failure::from(error).text,
                  "); if there are any, set PLAIT_LEADER and PLAIT_SECRET"));
    }
  }

  Vigil& vigil_;
  LocalRoute local_;
  LeaderRoute remote_;
  const bool has_other_hosts_;
  const Fd timer_ = create_timer();
};

}  // namespace

std::unique_ptr<Route> broadcast_route(Vigil& vigil,
                                       std::function<std::string(const std::string&)> broadcast) {
  return std::make_unique<BroadcastRoute>(vigil, std::move(broadcast));
}

std::unique_ptr<Route> local_route(Vigil& vigil, const std::string& socket_name) {
  return std::make_unique<LocalRoute>(vigil, socket_name);
}

std::unique_ptr<Route> leader_route(Vigil& vigil, const HostPort& leader, const std::string& secret,
                                    uint64_t round) {
  return std::make_unique<LeaderRoute>(vigil, leader, secret, round);
}

std::unique_ptr<Route> master_route(Vigil& vigil, const std::string& socket_name,
                                    const HostPort& leader, const std::string& secret,
                                    uint64_t round, bool has_other_hosts) {
  return std::make_unique<MasterRoute>(vigil, socket_name, leader, secret, round, has_other_hosts);
}

}  // namespace plait
