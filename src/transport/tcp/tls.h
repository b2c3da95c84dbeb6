#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/fd.h"
#include "transport/job_key.h"

struct ssl_st;

namespace plait {

// One end of a TLS 1.3 connection with a pre-shared key and no certificates. It turns bytes into
// bytes, without a socket or a lock; its owner serialises the calls. Methods throw Error if what
// they are given fails TLS's checks, or if OpenSSL fails. The session is useless after that.
//
// Once OpenSSL has shut down at the exit of the process, data is dropped both ways. An error would
// reset the connection, and the peer would take this process for unreachable instead of dead.
class TlsSession {
 public:
  enum class Role : uint8_t { client, server };

  // RFC 8446 allows AES-GCM 2^24.5 full records under one key.
  static constexpr uint64_t kRecordsPerKey = 1 << 23;
  // What a record adds to its at most 16 KiB of plaintext.
  static constexpr size_t kRecordOverheadBytes = 22;

  TlsSession(Role role, const Digest& shared_key, uint64_t records_per_key = kRecordsPerKey);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;
  ~TlsSession();

  // Takes the peer's next bytes of the TLS handshake, and appends the reply to `output`, also when
  // it throws. A client starts with no input. Returns whether the handshake has finished.
  bool advance_handshake(Bytes input, std::vector<std::byte>& output);

  // Appends the records that carry `plaintext` to `output`.
  void encrypt(Bytes plaintext, std::vector<std::byte>& output);
  // Takes bytes off the front of `input` until it has plaintext, and returns how much of `space` it
  // has filled. Only checked plaintext comes out. Call it until it returns 0: then `input` is used
  // up, and the session keeps the start of the next record.
  size_t decrypt(Bytes& input, std::span<std::byte> space);
  // Appends all plaintext that `input` completes to `output`.
  void decrypt_all(Bytes input, std::vector<std::byte>& output);

 private:
  friend struct TlsCallbacks;

  const Digest shared_key_;
  const uint64_t records_per_key_;
  uint64_t records_ = 0;  // Sent under the present key.
  ssl_st* ssl_ = nullptr;
  // Where OpenSSL reads and writes during a call.
  Bytes input_;
  std::vector<std::byte>* output_ = nullptr;
};

// A connection whose Handshake has finished.
struct AuthenticatedSocket {
  Fd fd = {};
  std::unique_ptr<TlsSession> tls = {};  // Null if the connection is in the clear.
};

}  // namespace plait
