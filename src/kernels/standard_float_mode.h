#pragma once

#include <cstdint>

namespace plait {

// While this object exists, the calling thread rounds to nearest and keeps subnormal numbers,
// whatever the program has chosen. Ranks that each compute a result would otherwise get different
// bits. It changes only this thread's floating-point control register, and restores it.
class StandardFloatMode {
 public:
  StandardFloatMode() : saved_(read()) {
    if ((saved_ & kBitsToClear) != 0) write(saved_ & ~kBitsToClear);
  }
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;
  ~StandardFloatMode() {
    if ((saved_ & kBitsToClear) != 0) write(saved_);
  }

 private:
#if defined(__x86_64__)
  // MXCSR: flush to zero, rounding, denormals are zero.
  static constexpr uint64_t kBitsToClear = 0xe040;
  static uint64_t read() { return __builtin_ia32_stmxcsr(); }
  static void write(uint64_t mode) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  // FPCR: flush to zero, rounding, and flush to zero for float16.
  static constexpr uint64_t kBitsToClear = 0x1c80000;
  static uint64_t read() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kBitsToClear = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t /*mode*/) {}
#endif

  const uint64_t saved_;
};

}  // namespace plait
