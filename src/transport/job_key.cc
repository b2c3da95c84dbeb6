// SHA-256 and HMAC through OpenSSL's one-shot functions, which versions 1.1.1 and 3 both have.
// No state is kept between calls. OpenSSL starts at the first digest.

#include "transport/job_key.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/hmac.h>

#include "base/hash.h"
#include "transport/openssl.h"

namespace plait {
namespace {

[[noreturn]] void throw_openssl_error() {
  ::ERR_clear_error();  // Other users of OpenSSL on this thread would take the error for theirs.
  throw Error("OpenSSL cannot compute SHA-256: it is out of memory, or check its openssl.cnf");
}

}  // namespace

Digest sha256(Bytes message) {
  Digest digest{};
  if (!start_openssl() || ::EVP_Digest(message.data(), message.size(), digest.data(), nullptr,
                                       ::EVP_sha256(), nullptr) != 1) {
    throw_openssl_error();
  }
  return digest;
}

Digest JobKey::sign(Bytes message) const {
  Digest digest{};
  const auto* const data = reinterpret_cast<const uint8_t*>(message.data());
  if (!start_openssl() || ::HMAC(::EVP_sha256(), secret_.data(), static_cast<int>(secret_.size()),
                                 data, message.size(), digest.data(), nullptr) == nullptr) {
    throw_openssl_error();
  }
  return digest;
}

bool JobKey::verify(Bytes message, const Digest& signature) const {
  return ::CRYPTO_memcmp(sign(message).data(), signature.data(), signature.size()) == 0;
}

std::string JobKey::derive(std::string_view purpose) const {
  const Digest digest = sign(Writer().put_text("derive").put_text(purpose).bytes());
  const auto words = Reader(bytes_of(digest)).get<std::array<uint64_t, 2>>();
  return to_hex(words[0]) + to_hex(words[1]);
}

}  // namespace plait
