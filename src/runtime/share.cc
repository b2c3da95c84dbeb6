#include "runtime/share.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "base/thread.h"
#include "engine/scheduler.h"
#include "runtime/group_handle.h"

namespace plait {

// The deleter of a pointer that carries a share.
struct Share::Keeper {
  std::unique_ptr<Share> share;
  void operator()(Runtime* /*runtime*/) { share.reset(); }
};

Share::Share(std::shared_ptr<Runtime> runtime, Count open_shares,
             std::shared_ptr<ContextServices> services)
    : runtime_(std::move(runtime)),
      open_shares_(std::move(open_shares)),
      services_(std::move(services)) {}

Share::~Share() {
  if (runtime_->in_forked_child()) return;
  const bool is_last = !closed_ && --*open_shares_ == 0;
  detail::Scheduler& scheduler = detail::Scheduler::of(services_->engine);
  // A thread of Plait's cannot wait for the others to end. The runtime's own end does that.
  if (on_plait_thread()) {
    scheduler.begin_shutdown();
    return;
  }
  if (is_last) runtime_->end();
  scheduler.shutdown(false);
  runtime_->node().remove_services(*services_);
}

std::shared_ptr<Runtime> Share::carry(std::unique_ptr<Share> share) {
  Runtime* const runtime = share->runtime_.get();
  return {runtime, Keeper{std::move(share)}};
}

std::shared_ptr<Runtime> Share::first(std::shared_ptr<Runtime> runtime) {
  Count one = std::make_shared<std::atomic<int>>(1);
  std::shared_ptr<ContextServices> services = runtime->node().world_services();
  std::unique_ptr<Share> share(new Share(std::move(runtime), std::move(one), std::move(services)));
  share->closed_ = false;
  return carry(std::move(share));
}

Share& Share::of(const std::shared_ptr<Runtime>& runtime) {
  return *std::get_deleter<Keeper>(runtime)->share;
}

std::shared_ptr<Runtime> Share::another() const {
  if (runtime_->in_forked_child() || open_shares_->load() == 0) return nullptr;
  std::unique_ptr<Share> share(new Share(runtime_, open_shares_, runtime_->node().add_services()));
  for (int count = open_shares_->load(); count > 0;) {
    if (!open_shares_->compare_exchange_weak(count, count + 1)) continue;
    share->closed_ = false;
    return carry(std::move(share));
  }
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
  detail::Scheduler::of(services_->engine).shutdown(true);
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
    for (const std::shared_ptr<GroupCore>& group : groups) runtime_->node().close(*group, true);
  });
}

void require_open_contexts(const Group& world, std::string_view subject,
                           std::span<const Rank> awaited) {
  const GroupHandle& handle = GroupHandle::of(world);
  Share::of(handle.runtime()).require_open();
  const Channel& channel = handle.channel();
  for (const Rank rank : channel.closed_contexts()) {
    if (std::ranges::find(awaited, rank) == awaited.end()) continue;
    const std::string who = channel.messenger().describe(rank, {Departure::Kind::left_job});
    throw PeerError(concat(subject, ": ", who), {rank});
  }
}

}  // namespace plait
