// Engine::copy(): checks two arrays, and submits an instruction that copies one to the other. Large
// contiguous copies are spread over the pool. No state of its own.

#include <cstring>
#include <memory>
#include <utility>

#include "base/text.h"
#include "engine/scheduler.h"
#include "kernels/strided.h"
#include "plait/engine.h"

namespace plait {
namespace {

constexpr size_t kGrainBytes = 256 << 10;

void check_copy(const Array& to, const Array& from) {
  if (to.type() != from.type() || to.count() != from.count()) {
    throw ArgumentError(str_format("copy: to is {}[{}], but from is {}[{}]", name(to.type()),
                                   to.count(), name(from.type()), from.count()));
  }
  if (to.count() == 0) return;
  if (to.data() == nullptr || from.data() == nullptr) {
    throw ArgumentError("copy: an array is a null pointer");
  }
  if (to.read_only()) throw ArgumentError("copy: to is read-only");
  if (!to.contiguous() && overlaps_itself(to)) {
    throw ArgumentError("copy: to is written, but its elements overlap one another");
  }
}

void copy_now(Pool& pool, const Array& to, const Array& from) {
  if (to.count() == 0) return;
  auto* const target = static_cast<std::byte*>(to.data());
  const auto* const source = static_cast<const std::byte*>(from.data());
  if (overlap(to, from) || (!to.contiguous() && !from.contiguous())) {
    const auto temporary = std::make_unique_for_overwrite<std::byte[]>(to.size_bytes());
    pack(from, temporary.get());
    unpack(temporary.get(), to);
  } else if (!from.contiguous()) {
    pack(from, target);
  } else if (!to.contiguous()) {
    unpack(source, to);
  } else {
    pool.parallel_for(to.size_bytes(), kGrainBytes, [&](size_t begin, size_t end) {
      std::memcpy(target + begin, source + begin, end - begin);
    });
  }
}

}  // namespace

void Engine::copy(const Array& to, const Array& from, Stream stream) {
  check_copy(to, from);
  submit({.name = "copy",
          .stream = std::move(stream),
          .reads = {from},
          .writes = {to},
          .run = [&pool = scheduler_->pool(), to, from] { copy_now(pool, to, from); }});
}

}  // namespace plait
