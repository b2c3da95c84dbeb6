#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "transport/job_key.h"
#include "transport/tcp/tls.h"

namespace plait {

// One side of the exchange that authenticates a new TCP connection. It is a state machine over
// bytes, without a socket or a lock; Connector drives it under the event loop's lock.
//
// The dialler is the side that connects, and an id is a process's Endpoint::id. The three messages
// have fixed sizes. Each side signs both sides' fresh nonces with the JobKey, so no message can be
// replayed. The dialler signs first, so an outsider who connects gets no signature to test guesses
// of the key against.
//
//   challenge, from the acceptor: magic, nonce
//   proof, from the dialler:      nonce, its id, the acceptor's id, signature
//   answer, from the acceptor:    code, signature
//
// The signatures also say whether each side wants TLS. If either does, a first answer starts a TLS
// handshake, and the real answer follows that. So neither side can be talked out of TLS, and
// processes that differ in it can still tell each other so.
class Handshake {
 public:
  enum class State : uint8_t {
    awaiting_challenge,
    awaiting_proof,  // This state and `awaiting_answer` include the TLS handshake.
    authenticated,   // The proof is right. The acceptor has to call answer().
    awaiting_answer,
    accepted,
    busy,        // The acceptor has, had or is dialling another connection with the dialler.
    denied,      // The keys differ.
    wrong_peer,  // The acceptor is not the process that the dialler wanted.
    tls_failed,  // See tls_error().
  };

  // The most that wanted_bytes() returns.
  static constexpr size_t kMaxWantedBytes = 4096;

  // dial() and accept() keep a pointer to `key`, which must outlive the Handshake.
  static Handshake dial(const JobKey& key, uint64_t own_id, uint64_t peer_id, bool wants_tls) {
    return {key, State::awaiting_challenge, own_id, peer_id, wants_tls};
  }
  static Handshake accept(const JobKey& key, uint64_t own_id, bool wants_tls);

  State state() const { return state_; }
  // The other side's id. On an acceptor it is 0 until the dialler is authenticated.
  uint64_t peer_id() const { return peer_id_; }
  // Known once the other side is authenticated.
  bool differs_in_tls() const { return peer_wants_tls_ != wants_tls_; }
  const std::string& tls_error() const { return tls_error_; }

  // How many bytes may be read without taking any that follow the handshake; 0 if none is awaited.
  size_t wanted_bytes() const;
  // The caller must pass at most wanted_bytes(). Throws Error for more.
  void receive(Bytes bytes);
  // For an acceptor in the state `authenticated`: accepts the connection, or else says `busy`.
  void answer(bool accepted);
  // What has to be sent now.
  std::vector<std::byte> take_output() { return std::exchange(output_, {}); }
  // In the state `accepted`: the session for all further bytes, or null if they go in the clear.
  std::unique_ptr<TlsSession> take_tls() { return std::move(tls_); }

 private:
  using Nonce = std::array<uint8_t, 16>;
  // Part of what is signed, so that a signature is valid for one kind of message only.
  enum class Code : uint64_t {
    proof,
    accepted,
    busy,
    denied,
    wrong_peer,
    tls_proof,    // The proof of a dialler that wants TLS.
    tls_wanted,   // The first answer of an acceptor that wants TLS.
    tls_granted,  // The first answer if only the dialler does.
    tls_key,      // Never sent: this signature is TLS's pre-shared key.
  };

  Handshake(const JobKey& key, State state, uint64_t own_id, uint64_t peer_id, bool wants_tls)
      : key_(&key), state_(state), own_id_(own_id), peer_id_(peer_id), wants_tls_(wants_tls) {}
  // What the signature in a message of that kind covers: the magic, `code`, nonces_ and ids_.
  Writer signed_bytes(Code code) const;
  Digest sign(Code code) const { return key_->sign(signed_bytes(code).bytes()); }
  void emit(const Writer& message);
  void on_challenge(Reader& message);
  void on_proof(Reader& message);
  void on_answer(Reader& message);
  void start_tls(TlsSession::Role role);
  void advance_tls(Bytes input);

  const JobKey* key_;
  State state_;
  uint64_t own_id_;
  uint64_t peer_id_;
  bool wants_tls_;
  bool peer_wants_tls_ = false;
  bool in_tls_handshake_ = false;
  std::unique_ptr<TlsSession> tls_;
  std::string tls_error_;
  std::array<Nonce, 2> nonces_{};  // The acceptor's, then the dialler's.
  // The ids as the proof gives them: the dialler's, then the acceptor's. Unlike own_id_ and
  // peer_id_, they are in one order on both sides, so that both sign equal bytes.
  std::array<uint64_t, 2> ids_{};
  std::vector<std::byte> input_;  // What has come of the awaited message.
  std::vector<std::byte> output_;
};

}  // namespace plait
