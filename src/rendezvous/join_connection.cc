// Reads and writes the fixed-size messages between a newcomer and a member, without blocking. Each
// message is sent with one call and read by its exact size, so packet and stream sockets both work.

#include "rendezvous/join_connection.h"

#include <sys/socket.h>

#include <cerrno>

namespace plait {

void JoinConnection::advance_handshake() {
  write(handshake_.take_output());
  while (handshake_.wanted_bytes() != 0 && fill(handshake_.wanted_bytes())) {
    handshake_.receive(std::exchange(input_, {}));
    write(handshake_.take_output());
  }
}

void JoinConnection::write(Bytes message) {
  if (message.empty() || error_ != 0) return;
  const ssize_t sent = ::send(socket_.get(), message.data(), message.size(), MSG_NOSIGNAL);
  if (sent != std::ssize(message)) error_ = sent < 0 ? errno : ENOBUFS;
}

bool JoinConnection::fill(size_t size_bytes) {
  if (error_ != 0) return false;
  const size_t filled = input_.size();
  input_.resize(size_bytes);
  const ssize_t received = ::recv(socket_.get(), &input_[filled], size_bytes - filled, 0);
  if (received == 0) error_ = ECONNRESET;
  if (received < 0 && errno != EAGAIN && errno != EINTR) error_ = errno;
  input_.resize(received > 0 ? filled + received : filled);
  return input_.size() == size_bytes;
}

}  // namespace plait
