#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "transport/tcp/tls.h"
#include "transport/transport.h"

// Carries messages over a TCP stream as frames: the message's size in 8 bytes, the message, and
// zeros up to a multiple of 8. Each connection has a reader and a writer. They have no lock of
// their own: TcpTransport uses them under the event loop's lock.

namespace plait {

// Finds the messages in received bytes, and returns them without copying.
class FrameReader {
 public:
  // A pool that all readers share. A reader keeps a buffer only while that holds part of a frame.
  using SpareBuffers = std::vector<std::unique_ptr<std::byte[]>>;

  // Where to put the stream's next bytes. Call next() until it returns nothing first; then the
  // result is never empty.
  std::span<std::byte> space(SpareBuffers& spares);
  // Says how many bytes were put into space().
  void commit(size_t size_bytes) { end_ += size_bytes; }
  // The next whole message, valid until space() or release_buffer(). Throws Error for a size above
  // kMaxMessageBytes.
  std::optional<Bytes> next();
  // Returns the buffer to the pool if no unread bytes are in it.
  void release_buffer(SpareBuffers& spares);

 private:
  // The size of the message at begin_, once its header has come.
  std::optional<size_t> message_bytes() const;

  std::unique_ptr<std::byte[]> buffer_;
  size_t begin_ = 0;  // The unread bytes are [begin_, end_).
  size_t end_ = 0;
};

// Writes frames to a socket, and queues what the socket has no room for.
class FrameWriter {
 public:
  size_t queued_bytes() const { return unsent_bytes() + unencrypted_.size(); }
  // The errno that broke the connection, or 0. It is kept because the kernel reports it only once.
  int error() const { return error_; }

  // Call it before anything is written. All frames then go through `tls`, which is borrowed, also
  // those that are already queued.
  void encrypt_with(TlsSession& tls);

  // Copies the message's frame to the queue, without writing.
  void queue(ByteSpans message);
  // Writes what is queued and then `message`, straight from its parts, and queues the rest.
  void write(int socket, ByteSpans message);
  // Writes what is queued. Returns whether the queue got shorter. A broken connection empties it.
  bool flush(int socket);

 private:
  size_t unsent_bytes() const { return queue_.size() - sent_; }
  // Sets parts_ to what is queued, followed by the message's frame.
  void gather(ByteSpans message);
  // Queues what follows the first `sent_bytes` of parts_.
  void queue_remainder(size_t sent_bytes);
  size_t bytes_written(ssize_t result);
  void drop_sent();

  std::vector<std::byte> queue_;
  size_t sent_ = 0;  // The bytes at the start of queue_ that are already written.
  int error_ = 0;
  uint64_t header_ = 0;  // Of the frame in parts_.
  std::vector<iovec> parts_;
  // With TLS, queue_ holds records. Frames wait here until flush(), so that small ones share a
  // record.
  std::vector<std::byte> unencrypted_;
  TlsSession* tls_ = nullptr;
};

}  // namespace plait
