#pragma once

#include <openssl/crypto.h>
#include <openssl/err.h>

#include <string>

// What every user of OpenSSL in Plait needs. Any thread may call these.

namespace plait {

// The loop's thread may still use OpenSSL while the process exits, so OpenSSL is asked not to free
// its state at exit. If another library has started OpenSSL first, that request comes too late;
// this then returns false after the cleanup, when any other call could crash.
inline bool start_openssl() { return ::OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr) == 1; }

// The first cause of this thread's last failure. Clears the thread's errors, which other users of
// OpenSSL would take for theirs.
inline std::string take_openssl_error() {
  const char* const reason = ::ERR_reason_error_string(::ERR_peek_error());
  ::ERR_clear_error();
  return reason != nullptr ? reason : "out of memory";
}

}  // namespace plait
