// Opens and closes one of the contexts that share a process's Runtime. The runtime counts its open
// contexts in an atomic, and the last one to close shuts it down. The functions take the event
// loop's lock for the lists of groups and of grown contexts.

#include "runtime/context_core.h"

#include <utility>

#include "base/thread.h"
#include "engine/scheduler.h"

namespace plait {

ContextCore::ContextCore(std::shared_ptr<Runtime> runtime,
                         std::shared_ptr<ContextServices> services, bool is_first)
    : runtime_(std::move(runtime)), services_(std::move(services)), closed_(!is_first) {}

ContextCore::~ContextCore() {
  if (runtime_->in_forked_child()) return;
  const bool is_last = !closed_ && --runtime_->open_contexts() == 0;
  std::optional<Engine>& engine = services_->own_engine;
  // One of Plait's own threads cannot join the others. The runtime joins them when it is destroyed.
  if (on_plait_thread()) {
    if (engine) detail::Scheduler::of(*engine).begin_shutdown();
    return;
  }
  if (is_last) runtime_->end();
  if (engine) detail::Scheduler::of(*engine).shutdown(/*interruptible=*/false);
  runtime_->stack().remove_services(*services_);
}

// Everything that can throw comes before the count is raised. A count of zero is final.
std::shared_ptr<ContextCore> ContextCore::open_sibling() const {
  std::atomic<int>& open_contexts = runtime_->open_contexts();
  if (runtime_->in_forked_child() || open_contexts.load() == 0) return nullptr;
  auto sibling =
      std::make_shared<ContextCore>(runtime_, runtime_->stack().add_services(), /*is_first=*/false);
  for (int count = open_contexts.load(); count > 0;) {
    if (!open_contexts.compare_exchange_weak(count, count + 1)) continue;
    sibling->closed_ = false;
    return sibling;
  }
  return nullptr;
}

void ContextCore::add(const std::shared_ptr<GroupCore>& group) noexcept {
  runtime_->loop().locked_noexcept([&] {
    if (closed_) return runtime_->stack().close(*group);
    std::erase_if(groups_, [](const std::weak_ptr<GroupCore>& each) { return each.expired(); });
    groups_.push_back(group);
  });
}

void ContextCore::require_open() const {
  runtime_->require_own_process();
  if (closed_) context_closed().raise();
}

void ContextCore::close() {
  if (runtime_->in_forked_child() || closed_.exchange(true)) return;
  close_grown();
  if (--runtime_->open_contexts() == 0) return runtime_->shut_down(/*interruptible=*/true);
  std::vector<std::shared_ptr<GroupCore>> groups;
  runtime_->loop().locked_noexcept([&] {
    for (const std::weak_ptr<GroupCore>& each : std::exchange(groups_, {})) {
      if (auto group = each.lock()) groups.push_back(std::move(group));
    }
  });
  runtime_->await_drained(groups);
  runtime_->loop().locked_noexcept([&] {
    for (const std::shared_ptr<GroupCore>& group : groups)
      runtime_->stack().close(*group, /*with_context=*/true);
  });
  groups.clear();
  if (join_settings_) runtime_->retire();
  if (auto& engine = services_->own_engine)
    detail::Scheduler::of(*engine).shutdown(/*interruptible=*/true);
}

void ContextCore::close_grown() {
  std::vector<std::weak_ptr<ContextCore>> grown;
  {
    const Loop::Lock access(runtime_->loop());
    grown.swap(grown_);
  }
  for (const std::weak_ptr<ContextCore>& each : grown) {
    if (const auto context = each.lock()) context->close();
  }
}

void ContextCore::take_newcomers(std::shared_ptr<const JoinSettings> settings,
                                 std::shared_ptr<ContextCore> origin) {
  origin_ = std::move(origin);
  if (settings->address.text.empty()) return;
  join_settings_ = std::move(settings);
  runtime_->listen_for_newcomers(join_settings_->address, join_settings_->settings.interface);
}

Inheritance ContextCore::inheritance(const std::shared_ptr<ContextCore>& origin) {
  return {origin, &origin->services().engine, origin->runtime().arena()};
}

void ContextCore::adopt(const std::shared_ptr<ContextCore>& grown) {
  grown->services_->services.borrower = grown;
  const Loop::Lock access(runtime_->loop());
  require_open();
  std::erase_if(grown_, [](const std::weak_ptr<ContextCore>& each) { return each.expired(); });
  grown_.push_back(grown);
}

void ContextCore::set_latest_world(std::weak_ptr<GroupHandle> world) {
  const Loop::Lock access(runtime_->loop());
  latest_world_ = std::move(world);
}

std::optional<std::shared_ptr<GroupHandle>> ContextCore::latest_world() const {
  const Loop::Lock access(runtime_->loop());
  return latest_world_ ? std::optional(latest_world_->lock()) : std::nullopt;
}

}  // namespace plait
