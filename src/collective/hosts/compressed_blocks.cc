// The reduce-scatter and the all-gather among hosts' leaders, with lossy compression and error
// feedback. Whoever polls the coroutines holds the event loop's lock. They always return true.

#include "collective/hosts/compressed_blocks.h"

#include <utility>

namespace plait {

void CompressedBlocks::prepare(const HierarchicalCall& collective, const Partials& partials,
                               size_t count, size_t per_segment) {
  if (count == 0) return;
  const Call& call = collective.call;
  const Compressor compressor(call.compression, partials.type(), collective.context.tuning.isa);
  // Each host's block may end in padding.
  const size_t padding = collective.topology.host_count() * kCompressedBlockCount;
  collective.compressed.reserve(collective.lanes.depth(),
                                compressor.compressed_bytes(per_segment + padding));
  Residual* const residual = call.residual;
  if (residual != nullptr &&
      (std::exchange(residual->must_be_dropped, false) || residual->values.size() != count)) {
    residual->values.assign(count, 0);
  }
}

CompressedBlocks::CompressedBlocks(const HierarchicalCall& collective, const Partials& partials,
                                   const Blocks& sums, size_t segment, size_t start)
    : compressor_(collective.call.compression, partials.type(), collective.context.tuning.isa),
      element_bytes_(partials.partial_bytes()),
      sums_(sums),
      compressed_{collective.compressed[segment], {0}},
      residual_(collective.call.residual),
      start_(start) {
  for (int host = 0; host < collective.topology.host_count(); ++host) {
    compressed_.starts.push_back(compressed_.starts.back() +
                                 compressor_.compressed_bytes(count_of(host)));
  }
}

void CompressedBlocks::compress(int host) const {
  const size_t first = start_ + sums_.starts[host] / element_bytes_;
  float* const lost = residual_ != nullptr ? residual_->values.data() + first : nullptr;
  note_finite(compressor_.compress(sums_.of(host).data(), lost, compressed_.of(host).data(),
                                   count_of(host)));
}

void CompressedBlocks::note_finite(bool finite) const {
  if (!finite && residual_ != nullptr) residual_->must_be_dropped = true;
}

Coroutine<bool> CompressedBlocks::combine(const HostRing& ring) const {
  for (const HostRing::Round round : ring.rounds()) {
    for (int block = round.kept; block < round.held; ++block) compress(ring.host_at(block));
    ring.receive(-round.kept, compressed_, 0, round.held - round.kept);
    ring.send(round.kept, compressed_, round.kept, round.held);
    co_await ring.complete();
    for (int block = 0; block < round.held - round.kept; ++block) {
      const int host = ring.host_at(block);
      note_finite(compressor_.accumulate(compressed_.of(host).data(), sums_.of(host).data(),
                                         count_of(host)));
    }
  }
  co_return true;
}

Coroutine<bool> CompressedBlocks::share(const HostRing& ring) const {
  compress(ring.host_at(0));
  co_await share_blocks(ring, compressed_);
  for (int host = 0; host + 1 < std::ssize(sums_.starts); ++host) {
    note_finite(
        compressor_.decompress(compressed_.of(host).data(), sums_.of(host).data(), count_of(host)));
  }
  co_return true;
}

}  // namespace plait
