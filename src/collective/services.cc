#include "collective/services.h"

#include <utility>

#include "base/text.h"
#include "engine/scheduler.h"

namespace plait {
namespace {

// Joins regions that touch, as the parts of one array do.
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

}  // namespace

void Request::begin(Done token) {
  constexpr size_t kMaxReasonBytes = 2048;
  const std::string reason = detail::Scheduler::reason_to_skip(token);
  done = std::move(token);
  if (reason.empty()) return;
  Call refused(call.operation);
  refused.refusal = shorten(reason, kMaxReasonBytes);
  refused.owners = std::move(call.owners);
  call = std::move(refused);
}

detail::Claim Services::claim(const Call& call) const {
  detail::Claim claim;
  if (detail::Scheduler::Scope::find(detail::Scheduler::of(engine)) != nullptr) return claim;
  add_regions(call.writes_data ? claim.writes : claim.reads, {&call.data, 1}, call.type);
  add_regions(claim.reads, call.sends, call.type);
  add_regions(claim.writes, call.receives, call.type);
  for (const Call::StandIn& stand_in : call.stand_ins) {
    (stand_in.written ? claim.strided_writes : claim.strided_reads).push_back(stand_in.array);
  }
  return claim;
}

void Services::finish(Request& request, std::optional<Failure> failure) const {
  Completion& completion = *request.completion;
  if (completion.done.load(std::memory_order_relaxed)) return;
  completion.operation.end();
  request.call.stand_ins.clear();
  if (!request.call.owners.empty()) loop().defer([owners = std::move(request.call.owners)] {});
  auto waiting = std::exchange(completion.callbacks, {});
  completion.failure = std::move(failure);
  completion.done.store(true, std::memory_order_release);
  if (request.done) {
    loop().defer([done = std::move(*request.done), error = completion.error()] { done(error); });
  }
  for (auto& callback : waiting) {
    engine.submit({.name = "callback",
                   .stream = callbacks,
                   .run = [callback = std::move(callback),
                           ended = request.completion] { callback(ended->error()); },
                   .unthrottled = true});
  }
}

}  // namespace plait
