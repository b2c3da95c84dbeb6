#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "runtime/runtime.h"

namespace plait {

// One Context's share of a Runtime: its groups, and its vote on when the runtime closes.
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
  // From now on close() waits for the engine's instructions.
  void use_engine() { uses_engine_ = true; }

  // These two may be called with the loop's lock.
  bool has_company() const { return open_shares_->load() > 1; }
  void require_open() const;

  // The last share closes the runtime, and any other only its own groups.
  void close();

 private:
  using Count = std::shared_ptr<std::atomic<int>>;
  struct Keeper;

  // Takes over one of `open_shares`.
  Share(std::shared_ptr<Runtime> runtime, Count open_shares);
  static std::shared_ptr<Runtime> carry(std::unique_ptr<Share> share);
  void close_groups() noexcept;

  const std::shared_ptr<Runtime> runtime_;
  const Count open_shares_;  // Of this runtime. Once 0 it stays so.
  std::atomic<bool> closed_{false};
  std::atomic<bool> uses_engine_{false};
  std::vector<std::weak_ptr<GroupCore>> groups_;  // Guarded by the loop's lock.
};

}  // namespace plait
