#pragma once

#include <cstdint>

#include "base/wire.h"

namespace plait::fuzz {

enum class Decoder : uint8_t {
  frames,
  acceptor,
  dialler,
  tcp_address,
  ucx_address,
  ucx_packet,
  process,
  bootstrap_info,
  failure,
};
inline constexpr int kDecoders = static_cast<int>(Decoder::failure) + 1;

// All that libFuzzer's entry point does. Returns false if the decoder threw Error, and aborts if
// it broke a promise.
bool feed(Bytes input);

}  // namespace plait::fuzz
