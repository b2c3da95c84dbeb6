// Wraps the system calls for non-blocking Unix packet sockets in the abstract namespace, and for
// passing descriptors over them (SCM_RIGHTS). Such sockets have no permissions, so each end checks
// the other's user. No state.

#include "transport/shm/unix_socket.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "plait/error.h"

namespace plait {
namespace {

constexpr size_t kMaxPacketBytes = 1024;
constexpr size_t kMaxFds = 8;

// The argument of sendmsg() and recvmsg(), with what it points to.
struct SocketMessage {
  explicit SocketMessage(Bytes bytes) : body{const_cast<std::byte*>(bytes.data()), bytes.size()} {}
  SocketMessage(const SocketMessage&) = delete;

  iovec body;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxFds * sizeof(int))> control{};
  msghdr header{.msg_name = nullptr,
                .msg_namelen = 0,
                .msg_iov = &body,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size(),
                .msg_flags = 0};
};

// Calls bind() or connect(). A leading zero byte selects the abstract namespace.
int call_with_name(decltype(&::connect) function, const Fd& socket, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const size_t copied = name.copy(address.sun_path + 1, kMaxSocketNameBytes);
  const auto size_bytes = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + copied);
  return function(socket.get(), reinterpret_cast<const sockaddr*>(&address), size_bytes);
}

Fd open_socket() {
  return Fd::checked(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                     "cannot open a Unix socket");
}

ucred peer_of(int socket) {
  ucred peer{.pid = 0, .uid = static_cast<uid_t>(-1), .gid = 0};
  socklen_t size_bytes = sizeof(peer);
  ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size_bytes);
  return peer;
}

bool is_own_user(const Fd& socket) { return peer_of(socket.get()).uid == ::geteuid(); }

}  // namespace

Fd listen_unix(const std::string& name) {
  Fd socket = open_socket();
  if (call_with_name(::bind, socket, name) != 0) {
    if (errno == EADDRINUSE) return {};
    throw_system_error("cannot bind a Unix socket");
  }
  if (::listen(socket.get(), SOMAXCONN) != 0) throw_system_error("cannot listen on a Unix socket");
  return socket;
}

Fd accept_unix(const Fd& listener) {
  while (true) {
    Fd socket(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (socket) {
      if (is_own_user(socket)) return socket;
    } else if (errno == EAGAIN) {
      return {};
    } else if (errno != ECONNABORTED && errno != EINTR) {
      throw_system_error("cannot accept a connection");
    }
  }
}

Fd connect_unix(const std::string& name) {
  Fd socket = open_socket();
  if (call_with_name(::connect, socket, name) != 0) {
    if (errno == EAGAIN) return {};
    throw_system_error("cannot connect to Unix socket @" + name);
  }
  if (!is_own_user(socket)) throw Error("Unix socket @" + name + " belongs to another user");
  return socket;
}

Fd try_connect_unix(const std::string& name) {
  Fd socket = open_socket();
  const bool connected = call_with_name(::connect, socket, name) == 0;
  const int error = connected ? ECONNREFUSED : errno;
  if (connected && is_own_user(socket)) return socket;
  socket = {};
  errno = error;
  return {};
}

int peer_pid(int socket) { return peer_of(socket).pid; }

bool send_packet(const Fd& socket, Bytes bytes, std::span<const int> fds) {
  SocketMessage message(bytes);
  message.header.msg_controllen = CMSG_SPACE(fds.size_bytes());
  cmsghdr* const rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(fds.size_bytes());
  std::memcpy(CMSG_DATA(rights), fds.data(), fds.size_bytes());
  if (::sendmsg(socket.get(), &message.header, MSG_NOSIGNAL) >= 0) return true;
  if (errno == EPIPE || errno == ECONNRESET || errno == ECONNREFUSED) return false;
  throw_system_error("cannot pass shared memory to a peer");
}

UnixPacket receive_packet(const Fd& socket) {
  UnixPacket packet{.bytes = std::vector<std::byte>(kMaxPacketBytes)};
  SocketMessage message(packet.bytes);
  ssize_t received = ::recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC);
  // If the peer ended with unread packets, one ECONNRESET precedes the packets that it had sent.
  if (received < 0 && errno == ECONNRESET) {
    received = ::recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC);
  }
  if (received < 0 && (errno == EAGAIN || errno == EINTR)) return packet;
  if (received <= 0) return {.status = UnixPacket::Status::closed};
  packet.status = UnixPacket::Status::received;
  packet.bytes.resize(static_cast<size_t>(received));
  const cmsghdr* const rights = CMSG_FIRSTHDR(&message.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    std::array<int, kMaxFds> fds{};
    const size_t size_bytes = rights->cmsg_len - CMSG_LEN(0);
    std::memcpy(fds.data(), CMSG_DATA(rights), size_bytes);
    for (size_t i = 0; i < size_bytes / sizeof(int); ++i) packet.fds.emplace_back(fds[i]);
  }
  // The kernel truncates the descriptors if this process has no room for them.
  if ((message.header.msg_flags & MSG_CTRUNC) != 0) {
    errno = EMFILE;
    throw_system_error("cannot receive shared memory from a peer");
  }
  return packet;
}

}  // namespace plait
