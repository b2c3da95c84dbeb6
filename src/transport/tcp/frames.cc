// Cuts a TCP stream into length-prefixed messages, and writes such frames with as few copies as it
// can. No lock of its own: each reader and writer belongs to one connection of TcpTransport, which
// holds the event loop's lock when it calls them.

#include "transport/tcp/frames.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"

namespace plait {
namespace {

constexpr size_t kHeaderBytes = sizeof(uint64_t);
constexpr uint64_t kPadding = 0;

// Reads fill the buffer this far, and further only to finish a frame. So the buffer stays in the
// cache, and nothing longer than a header is ever moved within it.
constexpr size_t kReadBytes = 130 << 10;
constexpr size_t kBufferBytes = kReadBytes + kMaxMessageBytes + 2 * kHeaderBytes;
constexpr size_t kMaxSpares = 2;

size_t frame_bytes(size_t message_bytes) {
  return kHeaderBytes + round_up(message_bytes, kHeaderBytes);
}

iovec iovec_of(const void* data, size_t size_bytes) {
  return {const_cast<void*>(data), size_bytes};
}

void release_if_large(std::vector<std::byte>& bytes) {
  if (bytes.empty() && bytes.capacity() > 4 * kMaxMessageBytes) bytes.shrink_to_fit();
}

}  // namespace

std::optional<size_t> FrameReader::message_bytes() const {
  if (end_ - begin_ < kHeaderBytes) return std::nullopt;
  const auto size_bytes = Reader({&buffer_[begin_], kHeaderBytes}).get<uint64_t>();
  Reader::require(size_bytes <= kMaxMessageBytes);
  return size_bytes;
}

std::span<std::byte> FrameReader::space(SpareBuffers& spares) {
  if (!buffer_ && spares.empty()) {
    buffer_ = std::make_unique_for_overwrite<std::byte[]>(kBufferBytes);
  } else if (!buffer_) {
    buffer_ = std::move(spares.back());
    spares.pop_back();
  }
  if (begin_ != 0 && end_ - begin_ <= kHeaderBytes) {
    std::memmove(buffer_.get(), buffer_.get() + begin_, end_ - begin_);
    end_ -= std::exchange(begin_, 0);
  }
  const size_t next_header_end = begin_ + frame_bytes(message_bytes().value_or(0)) + kHeaderBytes;
  return {buffer_.get() + end_, std::max(kReadBytes, next_header_end) - end_};
}

std::optional<Bytes> FrameReader::next() {
  const std::optional<size_t> size_bytes = message_bytes();
  if (!size_bytes || end_ - begin_ < frame_bytes(*size_bytes)) return std::nullopt;
  const Bytes message(buffer_.get() + begin_ + kHeaderBytes, *size_bytes);
  begin_ += frame_bytes(*size_bytes);
  return message;
}

void FrameReader::release_buffer(SpareBuffers& spares) {
  if (begin_ != end_ || !buffer_) return;
  begin_ = end_ = 0;
  if (spares.size() < kMaxSpares) spares.push_back(std::move(buffer_));
  buffer_.reset();
}

void FrameWriter::gather(ByteSpans message) {
  header_ = total_bytes(message);
  parts_ = {iovec_of(queue_.data() + sent_, unsent_bytes()), iovec_of(&header_, kHeaderBytes)};
  for (const Bytes part : message) {
    if (!part.empty()) parts_.push_back(iovec_of(part.data(), part.size()));
  }
  parts_.push_back(iovec_of(&kPadding, frame_bytes(header_) - kHeaderBytes - header_));
}

void FrameWriter::queue_remainder(size_t sent_bytes) {
  const size_t of_queue = std::min(sent_bytes, unsent_bytes());
  sent_ += of_queue;
  sent_bytes -= of_queue;
  drop_sent();
  std::vector<std::byte>& frames = tls_ != nullptr ? unencrypted_ : queue_;
  for (const iovec& each : std::span(parts_).subspan(1)) {
    const size_t skipped = std::min(sent_bytes, each.iov_len);
    const auto* const data = static_cast<const std::byte*>(each.iov_base);
    frames.insert(frames.end(), data + skipped, data + each.iov_len);
    sent_bytes -= skipped;
  }
}

// Interprets the result of a send. A broken connection counts as having taken everything, which
// empties the queue. The reading side then finds the error and ends the connection.
size_t FrameWriter::bytes_written(ssize_t result) {
  if (result >= 0) return static_cast<size_t>(result);
  if (errno == EAGAIN || errno == EINTR || errno == ENOBUFS || errno == ENOMEM) return 0;
  if (error_ == 0) error_ = errno;
  return SIZE_MAX;
}

// Compacts the queue once at least half of it is written, so the copying is amortised.
void FrameWriter::drop_sent() {
  if (sent_ < unsent_bytes()) return;
  queue_.erase(queue_.begin(), queue_.begin() + static_cast<ptrdiff_t>(std::exchange(sent_, 0)));
  release_if_large(queue_);
}

void FrameWriter::encrypt_with(TlsSession& tls) {
  tls_ = &tls;
  unencrypted_ = std::exchange(queue_, {});
}

void FrameWriter::queue(ByteSpans message) {
  gather(message);
  queue_remainder(/*sent_bytes=*/0);
}

void FrameWriter::write(int socket, ByteSpans message) {
  if (tls_ != nullptr) {
    queue(message);
    flush(socket);
    return;
  }
  gather(message);
  msghdr header{};
  header.msg_iov = parts_.data();
  header.msg_iovlen = parts_.size();
  queue_remainder(bytes_written(::sendmsg(socket, &header, MSG_NOSIGNAL)));
}

bool FrameWriter::flush(int socket) {
  if (!unencrypted_.empty()) {
    tls_->encrypt(unencrypted_, queue_);
    unencrypted_.clear();
    release_if_large(unencrypted_);
  }
  if (unsent_bytes() == 0) return false;
  const size_t sent_bytes =
      bytes_written(::send(socket, queue_.data() + sent_, unsent_bytes(), MSG_NOSIGNAL));
  sent_ += std::min(sent_bytes, unsent_bytes());
  drop_sent();
  return sent_bytes != 0;
}

}  // namespace plait
