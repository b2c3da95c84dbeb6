// memcpy with non-temporal stores on x86-64, for outputs far larger than the cache. No state.

#include "kernels/copy.h"

#include <algorithm>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "base/arithmetic.h"

namespace plait {

void copy_streaming(void* to, const void* from, size_t size_bytes) {
  if (size_bytes == 0) return;  // The pointers may be null.
  auto* target = static_cast<std::byte*>(to);
  const auto* source = static_cast<const std::byte*>(from);
  size_t done = 0;
#if defined(__x86_64__)
  // Only whole cache lines stream well. Memory is the limit, so SSE2 is wide enough.
  done = std::min(size_bytes, -address_of(to) % kCacheLineBytes);
  std::memcpy(target, source, done);
  const auto copy_line = [&](size_t offset) {
    const auto* source_line = reinterpret_cast<const __m128i*>(source + offset);
    auto* target_line = reinterpret_cast<__m128i*>(target + offset);
    for (size_t i = 0; i < kCacheLineBytes / sizeof(__m128i); ++i) {
      _mm_stream_si128(target_line + i, _mm_loadu_si128(source_line + i));
    }
  };
  // Prefetchers follow one page each, so several pages at a time keep more misses in flight.
  constexpr size_t kPageBytes = 4096;
  constexpr size_t kPages = 4;
  for (; size_bytes - done >= kPages * kPageBytes; done += kPages * kPageBytes) {
    for (size_t line = 0; line < kPageBytes; line += 2 * kCacheLineBytes) {
      for (size_t page = 0; page < kPages; ++page) {
        __builtin_prefetch(source + done + (page + kPages) * kPageBytes + line, 0, 2);
        copy_line(done + page * kPageBytes + line);
        copy_line(done + page * kPageBytes + line + kCacheLineBytes);
      }
    }
  }
  for (; size_bytes - done >= kCacheLineBytes; done += kCacheLineBytes) copy_line(done);
  _mm_sfence();
#endif
  std::memcpy(target + done, source + done, size_bytes - done);
}

}  // namespace plait
