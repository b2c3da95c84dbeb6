#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

// Chooses the instruction set (ISA) of the vector kernels at run time. The only state is the cached
// result of the detection, which is constant.

namespace plait {

// The instruction sets that kernels are built for. The baseline is SSE2 on x86-64 and NEON on Arm.
enum class Isa : uint8_t { baseline, avx2, avx512 };

// The widest one that this machine can run.
Isa best_isa();
bool supported(Isa isa);

std::string_view name(Isa isa);
std::optional<Isa> parse_isa(std::string_view text);

}  // namespace plait
