#include "runtime/share.h"

#include <algorithm>
#include <utility>

#include "engine/scheduler.h"

namespace plait {

// The deleter of a pointer that carries a share.
struct Share::Keeper {
  std::unique_ptr<Share> share;
  void operator()(Runtime* /*runtime*/) { share.reset(); }
};

Share::Share(std::shared_ptr<Runtime> runtime, Count open_shares)
    : runtime_(std::move(runtime)), open_shares_(std::move(open_shares)) {}

Share::~Share() {
  if (!closed_) --*open_shares_;
}

std::shared_ptr<Runtime> Share::carry(std::unique_ptr<Share> share) {
  Runtime* const runtime = share->runtime_.get();
  return {runtime, Keeper{std::move(share)}};
}

std::shared_ptr<Runtime> Share::first(std::shared_ptr<Runtime> runtime) {
  Count one = std::make_shared<std::atomic<int>>(1);
  return carry(std::unique_ptr<Share>(new Share(std::move(runtime), std::move(one))));
}

Share& Share::of(const std::shared_ptr<Runtime>& runtime) {
  return *std::get_deleter<Keeper>(runtime)->share;
}

std::shared_ptr<Runtime> Share::another() const {
  if (runtime_->in_forked_child()) return nullptr;
  std::unique_ptr<Share> share(new Share(runtime_, open_shares_));
  for (int count = open_shares_->load(); count > 0;) {
    if (open_shares_->compare_exchange_weak(count, count + 1)) return carry(std::move(share));
  }
  share->closed_ = true;
  return nullptr;
}

void Share::add(const std::shared_ptr<GroupCore>& group) noexcept {
  runtime_->loop().locked_noexcept([&] {
    if (closed_) return runtime_->node().close(*group);
    std::erase_if(groups_, [](const std::weak_ptr<GroupCore>& each) { return each.expired(); });
    groups_.push_back(group);
  });
}

void Share::require_open() const {
  runtime_->require_own_process();
  if (closed_) context_closed().raise();
}

void Share::close() {
  if (runtime_->in_forked_child() || closed_.exchange(true)) return;
  if (--*open_shares_ == 0) return runtime_->close();
  close_groups();
  if (uses_engine_) detail::Scheduler::of(runtime_->node().engine()).drain();
}

void Share::close_groups() noexcept {
  Loop& loop = runtime_->loop();
  std::vector<std::shared_ptr<GroupCore>> groups;
  loop.locked_noexcept([&] {
    for (const std::weak_ptr<GroupCore>& each : std::exchange(groups_, {})) {
      if (auto group = each.lock()) groups.push_back(std::move(group));
    }
  });
  try {
    Loop::Waiter(loop).wait([&] { return std::ranges::all_of(groups, &GroupCore::drained); },
                            loop.now() + std::chrono::seconds(2));
  } catch (const Error&) {
    return;  // The loop has failed, and the groups with it.
  }
  loop.locked_noexcept([&] {
    for (const std::shared_ptr<GroupCore>& group : groups) runtime_->node().close(*group);
  });
}

}  // namespace plait
