// The Unix socket on which a rank talks to `plait status`. It runs on the loop's thread, under the
// event loop's lock, and never waits for a client.

#include "runtime/status_server.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <utility>

#include "base/hash.h"
#include "base/json.h"
#include "base/text.h"
#include "transport/shm/unix_socket.h"

namespace plait {
namespace {

constexpr size_t kMaxStatusClients = 16;      // A further one displaces the oldest.
constexpr size_t kMaxUnreadBytes = 32 << 20;  // A client that reads less is disconnected.
constexpr size_t kMaxPacketsAtOnce = 64;      // That are read from one client.

// By StatusAnswer::State.
constexpr std::array kAnswerStates = {"answered", "stopped", "silent",
                                      "dead",     "left",    "unreachable"};

// A line of JSON that says whose answer it is, and then the answer.
std::string answer_packet(const StatusAnswer& answer, const Roster* roster) {
  std::string process;
  if (roster != nullptr) {
    const Process& author = (*roster)[answer.rank];
    process = str_format(R"(,"host":{},"pid":{})",
                         json_string(shorten(author.host_name, kMaxNameBytes)), author.pid);
  }
  return str_format("{{\"rank\":{},\"state\":\"{}\"{}}}\n{}", answer.rank,
                    kAnswerStates[static_cast<size_t>(answer.state)], process, answer.json);
}

// The ranks of a request: the first, and a bit for each rank from that one on.
std::vector<Rank> read_asked_ranks(Reader& request) {
  const auto first = request.get<Rank>();
  const auto bits = request.get_list<uint8_t>();
  Reader::require(first >= 0 && first <= INT32_MAX - 8 * std::ssize(bits));
  std::vector<Rank> ranks;
  for (int bit = 0; bit < 8 * std::ssize(bits); ++bit) {
    if ((bits[bit / 8] >> (bit % 8) & 1) != 0) ranks.push_back(first + bit);
  }
  return ranks;
}

}  // namespace

// A connection, and the packets for which its socket has had no room yet.
class StatusServer::Client {
 public:
  explicit Client(Fd socket) : socket_(std::move(socket)) {}

  const Fd& socket() const { return socket_; }

  void send(std::string packet) {
    if (unsent_bytes_ + packet.size() > kMaxUnreadBytes) return disconnect();
    unsent_bytes_ += packet.size();
    unsent_.push_back(std::move(packet));
    flush();
  }

  void flush() {
    for (; !unsent_.empty(); unsent_.pop_front()) {
      const std::string& packet = unsent_.front();
      if (::send(socket_.get(), packet.data(), packet.size(), MSG_NOSIGNAL) < 0) {
        if (errno != EAGAIN) disconnect();
        return;
      }
      unsent_bytes_ -= packet.size();
    }
  }

 private:
  // The socket then reads as closed, for which the server drops the client.
  void disconnect() const { ::shutdown(socket_.get(), SHUT_RDWR); }

  Fd socket_;
  std::deque<std::string> unsent_;
  size_t unsent_bytes_ = 0;
};

StatusServer::StatusServer(Poller& poller, StatusResponder& responder, ProcessId rank, int size,
                           const Roster* roster, StatusRelay* relay)
    : poller_(poller), responder_(responder), rank_(rank), roster_(roster), relay_(relay) {
  const Process* const leader = roster != nullptr ? &(*roster)[0] : nullptr;
  const uint64_t job = leader != nullptr ? hash_mix(hash_text(leader->address), leader->pid)
                                         : hash_mix(size == 1 ? ::getpid() : ::getppid(), size);
  // The socket's name says enough to list a rank that is stopped, and so cannot answer.
  listener_ = listen_unix(str_format("plait-status-{}-{}-{}", to_hex(job), rank, size));
  if (listener_) poller_.watch_listener(listener_, [this] { accept_clients(); });
}

StatusServer::~StatusServer() {
  for (const auto& client : clients_) poller_.unwatch(client->socket());
  poller_.unwatch(listener_);
}

void StatusServer::accept_clients() {
  while (Fd socket = accept_unix(listener_)) {
    if (clients_.size() == kMaxStatusClients) drop(std::shared_ptr(clients_.front()));
    const auto client = clients_.emplace_back(std::make_shared<Client>(std::move(socket)));
    client->send(responder_.full_report());
    poller_.watch(client->socket(), [this, client] { on_readable(client); });
  }
}

void StatusServer::drop(const std::shared_ptr<Client>& client) {
  poller_.unwatch(client->socket());
  std::erase(clients_, client);
}

// A packet of one byte says that the client has read an answer, and so has made room for more.
void StatusServer::on_readable(const std::shared_ptr<Client>& client) {
  try {
    for (size_t count = 0; count < kMaxPacketsAtOnce; ++count) {
      const UnixPacket packet = receive_packet(client->socket());
      if (packet.status == UnixPacket::Status::closed) return drop(client);
      if (packet.status == UnixPacket::Status::none_yet) break;
      if (packet.bytes.size() > 1) on_request(client, packet.bytes);
    }
    client->flush();
  } catch (const Error&) {
    drop(client);
  }
}

// Throws Error if the request is malformed.
void StatusServer::on_request(const std::shared_ptr<Client>& client, Bytes request) {
  Reader reader(request);
  const StatusQuestion question = StatusQuestion::read(reader);
  const std::vector<Rank> ranks = read_asked_ranks(reader);
  Reader::require(reader.rest().empty());
  // The answers may come when the client and this server are gone.
  const auto on_answer = [weak = std::weak_ptr(client),
                          roster = roster_](const StatusAnswer& answer) {
    if (const auto asker = weak.lock()) asker->send(answer_packet(answer, roster));
  };
  if (ranks == std::vector<Rank>{rank_}) {
    return responder_.answer(question, [on_answer, rank = rank_](std::string json) {
      on_answer({rank, StatusAnswer::State::answered, std::move(json)});
    });
  }
  Reader::require(relay_ != nullptr);
  roster_->require_ranks(ranks);
  relay_->ask(question, ranks, on_answer);
}

bool is_stopped(const Process& process) {
  const Fd file(::open(str_format("/proc/{}/stat", process.pid).c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 128> start{};  // "PID (NAME) STATE ...", where NAME may hold anything.
  if (!file || ::read(file.get(), start.data(), start.size() - 1) <= 0) return false;
  const std::string_view stat(start.data());
  const std::string_view rest = stat.substr(std::min(stat.rfind(')'), stat.size()));
  return rest.starts_with(") T") || rest.starts_with(") t");
}

}  // namespace plait
