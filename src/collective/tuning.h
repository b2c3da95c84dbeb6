#pragma once

#include <cstddef>

#include "kernels/isa.h"

namespace plait {

// The default of Tuning::pair_bytes; see Tuning for the terms. On Intel's cores a step must be
// small, so that the staged bytes and the user's data both fit in the L2 cache. On other cores a
// step costs more, so fewer and larger ones are faster.
inline size_t best_pair_bytes() {
#if defined(__x86_64__)
  if (__builtin_cpu_is("intel")) return 64 << 10;
#endif
  return 256 << 10;
}

// The sizes that choose between collective algorithms, and cut their data. A plain value that never
// changes once a group uses it, so any thread may read it.
//
// To stage data is to copy it into the Workspace that a host's members share, and a step is one
// exchange through that memory. A slot is a buffer in it, and a part is what one member sends to
// another.
struct Tuning {
  // On one host. These must be equal on a host's ranks.
  //
  // A member stages through two slots of this size, or of twice this size beyond two members.
  size_t slot_bytes = 256 << 10;
  // Up to this many members poll each other's flags. More meet in a tree whose nodes have this many
  // children. At least 2.
  int fan_in = 8;
  // What a member stages in a step of a reduction between two members. With more members it fills
  // the slot.
  size_t pair_bytes = best_pair_bytes();
  // A reduction other than premul_sum takes one step while all members' data together is at most
  // this.
  size_t one_step_bytes = 32 << 10;
  // What a member stages for each reader in a step of a call that only moves data.
  size_t move_bytes = 128 << 10;
  // From parts of this size on, peers read them in place if the system allows it.
  size_t peer_read_bytes = 128 << 10;
  // What each thread reduces directly in shared arrays before the call lets other work run.
  size_t direct_bytes = 1 << 20;
  // From this size on, a staged reduction shares its copies and sums among the pool's threads, in
  // pieces of at least the grain. That is a multiple of 64.
  size_t pool_bytes = 2 << 20;
  size_t pool_grain_bytes = 32 << 10;
  // An output of this size or more would only flush the cache, so stores to it bypass the cache.
  size_t streaming_bytes = 8 << 20;

  // Between hosts. These must be equal on all ranks. The first two decide the order of sums, and so
  // the bits of a result.
  //
  // Up to this size, or slot_bytes if less, the data of an all_reduce, reduce or broadcast travels
  // with the check that all members have made the same call. Beyond two hosts the limit is a
  // quarter of that.
  size_t inline_payload_bytes = 96 << 10;
  // A large call is cut into segments of this size, so that work within and between hosts overlaps.
  size_t segment_bytes = 2 << 20;
  // What a host receives of a broadcast before it passes that on.
  size_t relay_bytes = 240 << 10;
  // The most data in one message. A multiple of 64.
  size_t fragment_bytes = 120 << 10;
  // How far a sender may run ahead of the receives that its peer has posted: as much as the path
  // holds, within these bounds. The lower one is at least two fragments.
  size_t stream_window_bytes = 512 << 10;
  size_t max_stream_window_bytes = 8 << 20;
  // A path is taken to hold what this rate sends in one round trip. The round trip is measured, but
  // a path's rate shows only once the window is large enough.
  double path_bytes_per_second = 1.25e9;

  // For how many keys a group remembers the parameters of the collective that was matched by that
  // key. At least 1.
  size_t cached_keys = 4096;
  // The most that it keeps for the error feedback of keys that have been used only once.
  size_t new_residual_bytes = 1 << 30;

  // The instruction set of the kernels. It may differ between ranks.
  Isa isa = best_isa();
};

}  // namespace plait
