#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "collective/algorithms.h"
#include "group/group_services.h"
#include "group/key_cache.h"

namespace plait {

// A collective that members match by a key, instead of by its position among their calls.
struct KeyedRequest : Request {
  // A member's role in a broadcast that names no root, where the root is the member that passes
  // `is_source`. All other calls have Role::none.
  enum class Role : uint8_t { none, source, receiver, receiver_without_array };

  KeyedRequest(Call of_call, std::string_view of_key);

  // The call's name in errors and warnings: "key", and the quoted key.
  std::string subject() const;

  std::string key;
  uint64_t hash;  // Of the key.
  Role role = Role::none;
  std::vector<int64_t> shape = {};  // Of the source's array.
};

// Runs keyed calls once KeyedCalls has matched them, and so in the same order on all members.
// Callers hold the event loop's lock, which guards it.
//
// A key whose parameters are cached runs at once, with the usual check that all members have made
// the same call. If the key is new, or that check shows a difference, the members resolve it: they
// tell each other what they have. That finds a broadcast's source, type and shape, and ends in a
// new cache entry or a MismatchError.
class KeyResolution {
 public:
  KeyResolution(const Channel& channel, const Tuning& tuning)
      : channel_(channel), cache_(tuning.cached_keys, tuning.new_residual_bytes) {}

  // Borrows both arguments until the routine has ended.
  CollectiveRoutine run(CollectiveContext& context, KeyedRequest& request);

  // How often a key has been resolved. From any thread.
  uint64_t resolutions() const { return resolutions_.load(std::memory_order_relaxed); }

 private:
  CollectiveRoutine resolve(CollectiveContext& context, KeyedRequest& request, Residual residual);
  CollectiveRoutine explain_sources(CollectiveContext& context, KeyedRequest& request,
                                    std::vector<Rank> sources) const;
  bool adopt_if_unchanged(KeyedRequest& request, const KeyParameters& cached) const;

  const Channel& channel_;
  KeyCache cache_;
  std::atomic<uint64_t> resolutions_{0};
};

}  // namespace plait
