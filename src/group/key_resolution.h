#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "cluster/channel.h"
#include "collective/algorithms.h"
#include "collective/key_cache.h"
#include "collective/services.h"

namespace plait {

struct KeyedRequest : Request {
  // What a member of a broadcast that finds its source brings along.
  enum class Role : uint8_t { none, source, receiver, receiver_without_array };

  KeyedRequest(Call of_call, std::string_view of_key);

  std::string subject() const;

  std::string key;
  uint64_t hash;
  Role role = Role::none;
  std::vector<int64_t> shape = {};  // Of a source.
};

// Runs keyed calls, which all members take in one order.
//
// A key whose parameters are cached runs at once, checked like any call. If it is new, or that
// check shows a difference, the members first tell each other what they have. That finds a
// broadcast's source, type and shape, and ends in a new cache entry or a MismatchError.
class KeyResolution {
 public:
  KeyResolution(const Channel& channel, size_t cached_keys)
      : channel_(channel), cache_(cached_keys) {}

  // Borrows both arguments.
  Routine<std::optional<Failure>> run(Workbench& bench, KeyedRequest& request);

  // From any thread.
  uint64_t resolutions() const { return resolutions_.load(std::memory_order_relaxed); }

 private:
  Routine<std::optional<Failure>> resolve(Workbench& bench, KeyedRequest& request);
  bool adopt_if_unchanged(KeyedRequest& request, const KeyParameters& cached) const;

  const Channel& channel_;
  KeyCache cache_;
  std::atomic<uint64_t> resolutions_{0};
};

}  // namespace plait
