// Detects the widest vector instruction set that this processor supports, and names the sets. The
// only state is the result, a constant that is computed at first use.

#include "kernels/isa.h"

#include <array>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace plait {
namespace {

constexpr std::array<std::string_view, 3> kNames = {"baseline", "avx2", "avx512"};

Isa detect_isa() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Not every compiler's __builtin_cpu_supports knows F16C.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (has_f16c && __builtin_cpu_supports("avx2")) {
    const bool has_avx512 =
        __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return has_avx512 ? Isa::avx512 : Isa::avx2;
  }
#endif
  return Isa::baseline;
}

}  // namespace

Isa best_isa() {
  static const Isa best = detect_isa();  // CPUID takes microseconds in a virtual machine.
  return best;
}

bool supported(Isa isa) { return isa <= best_isa(); }

std::string_view name(Isa isa) { return kNames.at(static_cast<size_t>(isa)); }

std::optional<Isa> parse_isa(std::string_view text) {
  for (size_t i = 0; i < kNames.size(); ++i) {
    if (kNames[i] == text) return static_cast<Isa>(i);
  }
  return std::nullopt;
}

}  // namespace plait
