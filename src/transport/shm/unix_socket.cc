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

struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(kMaxFds * sizeof(int))> bytes{};
};

class AbstractAddress {
 public:
  explicit AbstractAddress(const std::string& name) {
    // A leading zero byte selects the abstract namespace.
    const size_t copied = name.copy(address_.sun_path + 1, kMaxSocketNameBytes);
    size_bytes_ = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + copied);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
  socklen_t size_bytes() const { return size_bytes_; }

 private:
  sockaddr_un address_{.sun_family = AF_UNIX, .sun_path = {}};
  socklen_t size_bytes_;
};

Fd open_socket() {
  return Fd::checked(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                     "cannot open a Unix socket");
}

ucred peer_of(const Fd& socket) {
  ucred peer{.pid = 0, .uid = static_cast<uid_t>(-1), .gid = 0};
  socklen_t size_bytes = sizeof(peer);
  ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size_bytes);
  return peer;
}

bool is_own_user(const Fd& socket) { return peer_of(socket).uid == ::geteuid(); }

}  // namespace

Fd listen_unix(const std::string& name) {
  Fd socket = open_socket();
  const AbstractAddress address(name);
  if (::bind(socket.get(), address.get(), address.size_bytes()) != 0) {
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
  const AbstractAddress address(name);
  if (::connect(socket.get(), address.get(), address.size_bytes()) != 0) {
    if (errno == EAGAIN) return {};
    throw_system_error("cannot connect to Unix socket @" + name);
  }
  if (!is_own_user(socket)) throw Error("Unix socket @" + name + " belongs to another user");
  return socket;
}

int peer_pid(const Fd& socket) { return peer_of(socket).pid; }

bool send_packet(const Fd& socket, Bytes bytes, std::span<const int> fds) {
  iovec body{const_cast<std::byte*>(bytes.data()), bytes.size()};
  ControlBuffer control;
  msghdr message{};
  message.msg_iov = &body;
  message.msg_iovlen = 1;
  message.msg_control = control.bytes.data();
  message.msg_controllen = CMSG_SPACE(fds.size_bytes());
  cmsghdr* const header = CMSG_FIRSTHDR(&message);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(fds.size_bytes());
  std::memcpy(CMSG_DATA(header), fds.data(), fds.size_bytes());
  if (::sendmsg(socket.get(), &message, MSG_NOSIGNAL) >= 0) return true;
  if (errno == EPIPE || errno == ECONNRESET || errno == ECONNREFUSED) return false;
  throw_system_error("cannot pass shared memory to a peer");
}

Packet receive_packet(const Fd& socket) {
  Packet packet;
  packet.bytes.resize(kMaxPacketBytes);
  iovec body{packet.bytes.data(), packet.bytes.size()};
  ControlBuffer control;
  msghdr message{};
  message.msg_iov = &body;
  message.msg_iovlen = 1;
  message.msg_control = control.bytes.data();
  message.msg_controllen = control.bytes.size();
  ssize_t received = ::recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC);
  // A peer that ended with packets unread causes one reset, ahead of the packets that it sent.
  if (received < 0 && errno == ECONNRESET) {
    received = ::recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC);
  }
  if (received < 0 && (errno == EAGAIN || errno == EINTR)) return packet;
  if (received <= 0) {
    packet.status = Packet::Status::closed;
    return packet;
  }
  packet.status = Packet::Status::received;
  packet.bytes.resize(static_cast<size_t>(received));
  const cmsghdr* const header = CMSG_FIRSTHDR(&message);
  if (header != nullptr && header->cmsg_type == SCM_RIGHTS) {
    std::array<int, kMaxFds> fds{};
    const size_t size_bytes = header->cmsg_len - CMSG_LEN(0);
    std::memcpy(fds.data(), CMSG_DATA(header), size_bytes);
    for (size_t i = 0; i < size_bytes / sizeof(int); ++i) packet.fds.emplace_back(fds[i]);
  }
  if ((message.msg_flags & MSG_CTRUNC) != 0) {
    errno = EMFILE;
    throw_system_error("cannot receive shared memory from a peer");
  }
  return packet;
}

}  // namespace plait
