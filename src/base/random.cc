// Random bytes from the kernel's generator. No state.

#include "base/random.h"

#include <unistd.h>

#include "base/fd.h"
#include "base/hash.h"

namespace plait {

void fill_randomly(std::span<std::byte> bytes) {
  if (::getentropy(bytes.data(), bytes.size()) != 0) throw_system_error("cannot get random bytes");
}

std::string random_hex() {
  return to_hex(random_value<uint64_t>()) + to_hex(random_value<uint64_t>());
}

}  // namespace plait
