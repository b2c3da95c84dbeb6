// Registers and ends the calls of a context's groups, and tells the engine which memory a call
// uses. Ending a call wakes its waiters and schedules its callbacks, without allocating. The event
// loop's lock guards the list of unfinished calls and their Completions. Whoever registers or ends
// a call holds that lock.

#include "group/group_services.h"

#include <utility>

#include "base/text.h"
#include "engine/scheduler.h"

namespace plait {
namespace {

// Appends the regions to `ranges`, and joins those that touch, as the parts of one array do.
void add_regions(MemoryRanges& ranges, std::span<const Region> regions, DataType type) {
  MemoryRange joined(nullptr, 0);
  for (const Region& region : regions) {
    const MemoryRange range(region.data, region.count * size_bytes(type));
    if (range.begin >= joined.begin && range.begin <= joined.end) {
      joined.end = std::max(joined.end, range.end);
    } else if (region.count != 0) {
      if (joined.end != joined.begin) ranges.push_back(joined);
      joined = range;
    }
  }
  if (joined.end != joined.begin) ranges.push_back(joined);
}

// Moves `callback` into an engine instruction. If the engine has been shut down, `callback` is left
// as it is.
void submit_callback(const GroupServices& services, std::shared_ptr<Completion> ended,
                     Completion::Callback& callback) {
  detail::Scheduler& scheduler = detail::Scheduler::of(services.engine);
  scheduler.submit_reserved("callback", services.callbacks, [&] {
    auto body = [callback = std::exchange(callback, {}), ended = std::move(ended)] {
      const detail::Overtakable overtakable(callback.overtaken_after);
      callback.function(ended->error());
    };
    static_assert(sizeof(body) <= InlineFunction<>::kInlineBytes, "It must not be allocated.");
    return InlineFunction<>(std::move(body));
  });
}

}  // namespace

Stream make_callback_stream(Engine& engine) {
  return detail::Scheduler::of(engine).make_overtakable_stream("callbacks");
}

void Request::begin(Done token) {
  constexpr size_t kMaxReasonBytes = 2048;
  const std::string reason =
      detail::Scheduler::reason_to_skip(completion->token.emplace(std::move(token)));
  if (reason.empty()) return;
  Call refused(call.operation);
  refused.refusal = shorten(reason, kMaxReasonBytes);
  refused.owners = std::move(call.owners);
  call = std::move(refused);
}

detail::CallAccesses GroupServices::accesses_of(const Call& call) const {
  detail::CallAccesses accesses;
  if (detail::Scheduler::Scope::find(detail::Scheduler::of(engine)) != nullptr) return accesses;
  add_regions(call.writes_data ? accesses.writes : accesses.reads, {&call.data, 1}, call.type);
  add_regions(accesses.reads, call.sends, call.type);
  add_regions(accesses.writes, call.receives, call.type);
  for (const Call::PackedCopy& packed : call.packed_copies) {
    (packed.written ? accesses.strided_writes : accesses.strided_reads).push_back(packed.array);
  }
  return accesses;
}

void GroupServices::accept(const Request& request) const {
  loop().assert_held();
  unfinished.push_back(request.completion);
  request.completion->index = unfinished.size() - 1;
}

void GroupServices::then(Completion& completion, Completion::Callback callback) const {
  loop().assert_held();
  auto& list = completion.callbacks;
  // Grow the list first, so that nothing can throw once the engine has made its reservation.
  if (list.size() == list.capacity()) list.reserve(2 * list.size() + 1);
  detail::Scheduler::of(engine).reserve();
  list.push_back(std::move(callback));
}

void GroupServices::finish(Request& request, std::optional<Failure> failure) const noexcept {
  if (!request.completion || request.completion->done.load(std::memory_order_relaxed)) return;
  request.call.packed_copies.clear();
  request.completion->owners = std::move(request.call.owners);
  finish(request.completion, std::move(failure));
}

void GroupServices::finish(std::shared_ptr<Completion> completion,
                           std::optional<Failure> failure) const noexcept {
  loop().assert_held();
  Completion& ended = *completion;
  if (ended.done.load(std::memory_order_relaxed)) return;
  // Remove it from `unfinished` by swapping it with the last.
  if (ended.index) {
    unfinished.back()->index = ended.index;
    std::swap(unfinished[*ended.index], unfinished.back());
    unfinished.pop_back();
  }
  ended.operation.end();
  ended.failure = std::move(failure);
  ended.done.store(true, std::memory_order_release);
  for (Completion::Callback& callback : ended.callbacks)
    submit_callback(*this, completion, callback);
  std::erase_if(ended.callbacks, [](const auto& callback) { return !callback.function; });
  // Whatever is left may run the user's code, so Completion::run() does it outside the lock.
  if (!ended.token && ended.owners.empty() && ended.callbacks.empty()) return;
  ended.self = std::move(completion);
  loop().defer(ended);
}

void GroupServices::finish_all(const Failure& failure) const {
  while (!unfinished.empty()) finish(unfinished.back(), failure);
}

}  // namespace plait
