#pragma once

#include <cstddef>

namespace plait {

// memcpy for outputs far larger than the cache. Its stores bypass the cache where the machine can
// do that, which saves reading the lines that they replace. The stores are fenced before the
// function returns. No state.
void copy_streaming(void* to, const void* from, size_t size_bytes);

}  // namespace plait
