// Reads and writes the fixed-size messages between a newcomer and a member, without blocking. Each
// message is sent with one call and read whole, so packet and stream sockets both work.

#include "rendezvous/join_connection.h"

#include <sys/socket.h>

#include <cerrno>
#include <iterator>

namespace plait {

void JoinConnection::advance_handshake() {
  send(handshake_.take_output());
  while (handshake_.wanted_bytes() != 0) {
    const std::vector<std::byte> received = receive(handshake_.wanted_bytes());
    if (received.empty()) return;
    handshake_.receive(received);
    send(handshake_.take_output());
  }
  if (!tls_ && handshake_.state() == Handshake::State::accepted) tls_ = handshake_.take_tls();
}

void JoinConnection::write(Bytes message) {
  if (!tls_ || error_ != 0) return send(message);
  std::vector<std::byte> records;
  tls_->encrypt(message, records);
  send(records);
}

void JoinConnection::send(Bytes bytes) {
  if (bytes.empty() || error_ != 0) return;
  const ssize_t sent = ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  if (sent != std::ssize(bytes)) error_ = sent < 0 ? errno : ENOBUFS;
}

// Empty if nothing has arrived.
std::vector<std::byte> JoinConnection::receive(size_t max_bytes) {
  if (error_ != 0) return {};
  std::vector<std::byte> bytes(max_bytes);
  const ssize_t received = ::recv(socket_.get(), bytes.data(), bytes.size(), 0);
  if (received == 0) error_ = ECONNRESET;
  if (received < 0 && errno != EAGAIN && errno != EINTR) error_ = errno;
  bytes.resize(std::max<ssize_t>(received, 0));
  return bytes;
}

bool JoinConnection::fill(size_t size_bytes) {
  if (input_.size() >= size_bytes) return true;
  const size_t missing = size_bytes - input_.size();
  if (!tls_) {
    std::ranges::copy(receive(missing), std::back_inserter(input_));
  } else if (const auto records = receive(missing + TlsSession::kRecordOverheadBytes);
             !records.empty()) {
    try {
      tls_->decrypt_all(records, input_);
    } catch (const Error&) {
      error_ = EBADMSG;
    }
  }
  return input_.size() >= size_bytes;
}

}  // namespace plait
