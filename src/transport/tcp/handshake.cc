// The challenge, proof and answer by which two ends of a TCP connection show that they have the
// job's key. Each Handshake is a state machine that does no I/O and has no lock; its owner
// serialises the calls.

#include "transport/tcp/handshake.h"

#include "base/failure.h"
#include "base/random.h"

namespace plait {
namespace {

// "plaitcp1". The handshake and the frames are the same in all protocol versions, so that rank 0
// can tell a rank of another version why it is refused.
constexpr uint64_t kMagic = 0x3170637469616c70;

constexpr size_t kChallengeBytes = 24;
constexpr size_t kProofBytes = 64;
constexpr size_t kAnswerBytes = 40;

}  // namespace

Handshake Handshake::accept(const JobKey& key, uint64_t own_id, bool wants_tls) {
  Handshake handshake(key, State::awaiting_proof, own_id, /*peer_id=*/0, wants_tls);
  handshake.nonces_[0] = random_value<Nonce>();
  handshake.emit(Writer().put(kMagic).put(handshake.nonces_[0]));
  return handshake;
}

// The sides take turns in TLS's handshake too, so nothing else can be in the socket meanwhile.
size_t Handshake::wanted_bytes() const {
  if (in_tls_handshake_) return kMaxWantedBytes;
  if (state_ == State::awaiting_challenge) return kChallengeBytes - input_.size();
  if (state_ == State::awaiting_proof) return kProofBytes - input_.size();
  return state_ == State::awaiting_answer ? kAnswerBytes - input_.size() : 0;
}

Writer Handshake::signed_bytes(Code code) const {
  return Writer().put(kMagic).put(code).put(nonces_).put(ids_);
}

void Handshake::emit(const Writer& message) {
  output_.insert(output_.end(), message.bytes().begin(), message.bytes().end());
}

void Handshake::receive(Bytes bytes) {
  if (bytes.empty()) return;
  Reader::require(bytes.size() <= wanted_bytes());
  if (in_tls_handshake_) return advance_tls(bytes);
  input_.insert(input_.end(), bytes.begin(), bytes.end());
  if (wanted_bytes() != 0) return;
  const std::vector<std::byte> whole = std::exchange(input_, {});
  Reader message(whole);
  if (state_ == State::awaiting_challenge) return on_challenge(message);
  if (state_ == State::awaiting_proof) return on_proof(message);
  on_answer(message);
}

void Handshake::on_challenge(Reader& message) {
  state_ = State::wrong_peer;
  if (message.get<uint64_t>() != kMagic) return;
  nonces_ = {message.get<Nonce>(), random_value<Nonce>()};
  ids_ = {own_id_, peer_id_};
  emit(Writer().put(nonces_[1]).put(ids_).put(sign(wants_tls_ ? Code::tls_proof : Code::proof)));
  state_ = State::awaiting_answer;
}

void Handshake::on_proof(Reader& message) {
  nonces_[1] = message.get<Nonce>();
  ids_ = message.get<std::array<uint64_t, 2>>();
  const bool is_for_this_process = ids_[1] == own_id_ && ids_[0] != own_id_;
  const auto signature = message.get<Digest>();
  const auto is_signed_as = [&](Code code) {
    return key_->verify(signed_bytes(code).bytes(), signature);
  };
  const bool is_plain_proof = is_signed_as(Code::proof);
  if (is_for_this_process && (is_plain_proof || is_signed_as(Code::tls_proof))) {
    peer_id_ = ids_[0];
    peer_wants_tls_ = !is_plain_proof;
    if (wants_tls_ || peer_wants_tls_) {
      const Code code = wants_tls_ ? Code::tls_wanted : Code::tls_granted;
      emit(Writer().put(code).put(sign(code)));
      return start_tls(TlsSession::Role::server);
    }
    state_ = State::authenticated;
    return;
  }
  // A refusal has no signature, since the dialler has not shown that it has the key.
  state_ = is_for_this_process ? State::denied : State::wrong_peer;
  emit(Writer().put(is_for_this_process ? Code::denied : Code::wrong_peer).put(Digest{}));
}

void Handshake::answer(bool accepted) {
  const Code code = accepted ? Code::accepted : Code::busy;
  emit(Writer().put(code).put(sign(code)));
  state_ = accepted ? State::accepted : State::busy;
}

void Handshake::on_answer(Reader& message) {
  const auto code = message.get<Code>();
  state_ = code == Code::denied ? State::denied : State::wrong_peer;
  if (!key_->verify(signed_bytes(code).bytes(), message.get<Digest>())) return;
  if (!tls_ && (code == Code::tls_wanted || code == Code::tls_granted)) {
    peer_wants_tls_ = code == Code::tls_wanted;
    state_ = State::awaiting_answer;
    return start_tls(TlsSession::Role::client);
  }
  if (wants_tls_ && !tls_) return;
  if (code == Code::accepted) state_ = State::accepted;
  if (code == Code::busy) state_ = State::busy;
}

// The pre-shared key covers both nonces, so it ties the session to this handshake.
void Handshake::start_tls(TlsSession::Role role) {
  tls_ = std::make_unique<TlsSession>(role, sign(Code::tls_key));
  in_tls_handshake_ = true;
  advance_tls({});
}

void Handshake::advance_tls(Bytes input) {
  try {
    if (!tls_->advance_handshake(input, output_)) return;
    if (state_ == State::awaiting_proof) state_ = State::authenticated;
  } catch (const Error& error) {
    tls_error_ = Failure::from(error).text;
    state_ = State::tls_failed;
  }
  in_tls_handshake_ = false;
}

}  // namespace plait
