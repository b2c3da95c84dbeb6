#pragma once

#include <cstdint>

#include "base/wire.h"

// The checksum of a checkpoint's files. No state.

namespace plait::ps {

// Extends the CRC-32C `crc` of earlier data by `bytes`. Start with 0.
uint32_t crc32c(uint32_t crc, Bytes bytes);

}  // namespace plait::ps
