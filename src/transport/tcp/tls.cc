// TLS 1.3 through OpenSSL, on memory instead of a socket. Both ends prove the pre-shared key, and
// mix in a fresh Diffie-Hellman exchange. The only shared state is an immutable SSL_CTX and
// BIO_METHOD, which are never freed.

#include "transport/tcp/tls.h"

#include <openssl/ssl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <new>
#include <string_view>

#include "base/arithmetic.h"
#include "base/scope_exit.h"
#include "plait/error.h"
#include "transport/openssl.h"

namespace plait {
namespace {

constexpr std::string_view kKeyIdentity = "plait";

void require_tls(bool succeeded) {
  if (!succeeded) throw Error("OpenSSL cannot do TLS 1.3: " + take_openssl_error());
}

void require_openssl() {
  if (!start_openssl()) throw Error("OpenSSL has shut down, or cannot start");
}

}  // namespace

struct TlsCallbacks {
  static int read(BIO* bio, char* data, size_t size_bytes, size_t* done) {
    Bytes& input = static_cast<TlsSession*>(::BIO_get_data(bio))->input_;
    BIO_clear_retry_flags(bio);
    *done = std::min(size_bytes, input.size());
    if (*done == 0) {
      BIO_set_retry_read(bio);
      return 0;
    }
    std::memcpy(data, input.data(), *done);
    input = input.subspan(*done);
    return 1;
  }

  // The alert that follows a bad record has no output to go to. The connection is reset instead.
  static int write(BIO* bio, const char* data, size_t size_bytes, size_t* done) {
    std::vector<std::byte>* const output = static_cast<TlsSession*>(::BIO_get_data(bio))->output_;
    const Bytes bytes = std::as_bytes(std::span(data, size_bytes));
    try {
      if (output != nullptr) output->insert(output->end(), bytes.begin(), bytes.end());
    } catch (const std::bad_alloc&) {
      return 0;
    }
    *done = size_bytes;
    return 1;
  }

  static long control(BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) {
    return command == BIO_CTRL_FLUSH ? 1 : 0;
  }

  static unsigned server_key(SSL* ssl, const char* /*identity*/, uint8_t* key,
                             unsigned /*max_key_bytes*/) {
    const Digest& shared = static_cast<TlsSession*>(SSL_get_app_data(ssl))->shared_key_;
    std::ranges::copy(shared, key);
    return shared.size();
  }

  static unsigned client_key(SSL* ssl, const char* /*hint*/, char* identity,
                             unsigned max_identity_bytes, uint8_t* key, unsigned max_key_bytes) {
    identity[kKeyIdentity.copy(identity, max_identity_bytes)] = '\0';
    return server_key(ssl, identity, key, max_key_bytes);
  }

  static BIO_METHOD* make_method() {
    BIO_METHOD* const method = ::BIO_meth_new(BIO_TYPE_SOURCE_SINK, "plait");
    require_tls(method != nullptr);
    ::BIO_meth_set_read_ex(method, read);
    ::BIO_meth_set_write_ex(method, write);
    ::BIO_meth_set_ctrl(method, control);
    return method;
  }

  static SSL_CTX* make_context() {
    std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> owner(::SSL_CTX_new(::TLS_method()),
                                                       ::SSL_CTX_free);
    SSL_CTX* const context = owner.get();
    require_tls(context != nullptr && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
                SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) == 1 &&
                ::SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1 &&
                ::SSL_CTX_set_num_tickets(context, 0) == 1 &&
                ::SSL_CTX_set_block_padding(context, 0) == 1);
    ::SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
    ::SSL_CTX_set_psk_client_callback(context, client_key);
    ::SSL_CTX_set_psk_server_callback(context, server_key);
    return owner.release();
  }
};

TlsSession::TlsSession(Role role, const Digest& shared_key, uint64_t records_per_key)
    : shared_key_(shared_key), records_per_key_(records_per_key) {
  require_openssl();
  static SSL_CTX* const context = TlsCallbacks::make_context();
  static BIO_METHOD* const method = TlsCallbacks::make_method();
  std::unique_ptr<SSL, void (*)(SSL*)> ssl(::SSL_new(context), ::SSL_free);
  require_tls(ssl != nullptr && SSL_set_app_data(ssl.get(), this) == 1);
  BIO* const bio = ::BIO_new(method);
  require_tls(bio != nullptr);
  ::BIO_set_data(bio, this);
  ::BIO_set_init(bio, 1);
  ::SSL_set_bio(ssl.get(), bio, bio);
  if (role == Role::client) {
    // No authority is trusted, so a server that offers a certificate in place of the key fails.
    ::SSL_set_verify(ssl.get(), SSL_VERIFY_PEER, nullptr);
    ::SSL_set_connect_state(ssl.get());
  } else {
    ::SSL_set_accept_state(ssl.get());
  }
  ssl_ = ssl.release();
}

TlsSession::~TlsSession() {
  if (start_openssl()) ::SSL_free(ssl_);
}

bool TlsSession::advance_handshake(Bytes input, std::vector<std::byte>& output) {
  require_openssl();
  input_ = input;
  output_ = &output;
  const ScopeExit forget_output([this] { output_ = nullptr; });
  ::ERR_clear_error();  // SSL_get_error() would report another library's error.
  const int result = ::SSL_do_handshake(ssl_);
  if (result != 1 && ::SSL_get_error(ssl_, result) == SSL_ERROR_WANT_READ) return false;
  if (result != 1) throw Error("the TLS handshake failed: " + take_openssl_error());
  // OpenSSL counts a session with a pre-shared key as reused.
  Reader::require(::SSL_session_reused(ssl_) == 1 && input_.empty());
  return true;
}

void TlsSession::encrypt(Bytes plaintext, std::vector<std::byte>& output) {
  if (plaintext.empty() || !start_openssl()) return;
  output_ = &output;
  const ScopeExit forget_output([this] { output_ = nullptr; });
  if (records_ >= records_per_key_) {
    require_tls(::SSL_key_update(ssl_, SSL_KEY_UPDATE_NOT_REQUESTED) == 1);
    records_ = 0;
  }
  records_ += divide_up(plaintext.size(), size_t{SSL3_RT_MAX_PLAIN_LENGTH});
  size_t written = 0;
  require_tls(::SSL_write_ex(ssl_, plaintext.data(), plaintext.size(), &written) == 1);
}

size_t TlsSession::decrypt(Bytes& input, std::span<std::byte> space) {
  if (!start_openssl()) {
    input = {};
    return 0;
  }
  input_ = input;
  ::ERR_clear_error();
  size_t filled = 0;
  if (::SSL_read_ex(ssl_, space.data(), space.size(), &filled) != 1 &&
      ::SSL_get_error(ssl_, 0) != SSL_ERROR_WANT_READ) {
    throw Error("its data was altered on the way; TLS says: " + take_openssl_error());
  }
  input = input_;
  return filled;
}

void TlsSession::decrypt_all(Bytes input, std::vector<std::byte>& output) {
  std::array<std::byte, 1024> space;
  while (const size_t filled = decrypt(input, space)) {
    output.insert(output.end(), space.begin(), space.begin() + filled);
  }
}

}  // namespace plait
