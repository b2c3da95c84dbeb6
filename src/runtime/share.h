#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/runtime.h"

namespace plait {

// One Context's share of a Runtime: its groups, its engine, and its vote on when the runtime
// closes.
//
// A share lives in the control block of a pointer to the runtime. Groups hand that pointer on to
// the groups that are formed from them, so each group keeps its share alive and can find it.
// Its functions take the loop's lock.
class Share {
 public:
  // The first share of a runtime that has just started.
  static std::shared_ptr<Runtime> first(std::shared_ptr<Runtime> runtime);
  // `runtime` must come from first() or another().
  static Share& of(const std::shared_ptr<Runtime>& runtime);

  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;
  ~Share();

  // A further share of the same runtime. Null if that has closed, or is a parent process's.
  std::shared_ptr<Runtime> another() const;

  // Takes a new group, which is closed at once if the share is.
  void add(const std::shared_ptr<GroupCore>& group) noexcept;
  const Services& services() const { return services_->services; }

  // May be called with the loop's lock.
  void require_open() const;

  // The last share closes the runtime, and any other only its own groups and engine.
  void close();

 private:
  using Count = std::shared_ptr<std::atomic<int>>;
  struct Keeper;

  // It counts as closed until it is given one of `open_shares`.
  Share(std::shared_ptr<Runtime> runtime, Count open_shares,
        std::shared_ptr<ContextServices> services);
  static std::shared_ptr<Runtime> carry(std::unique_ptr<Share> share);
  void close_groups() noexcept;

  const std::shared_ptr<Runtime> runtime_;
  const Count open_shares_;  // Of this runtime. Once 0 it stays so.
  const std::shared_ptr<ContextServices> services_;
  std::atomic<bool> closed_{true};
  std::vector<std::weak_ptr<GroupCore>> groups_;  // Guarded by the loop's lock.
};

// A rank that closes a shared context stays in the job, so the syncs and the controller, which use
// no group, do not miss it. Their waits call this, under the loop's lock. It throws CancelledError
// if the context of `world` is closed here, and PeerError if it is on one of the `awaited` ranks.
void require_open_contexts(const Group& world, std::string_view subject,
                           std::span<const Rank> awaited);

}  // namespace plait
