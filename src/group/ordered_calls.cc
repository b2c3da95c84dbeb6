// Runs a group's collectives without a key, one at a time and in the order of issue. begin(), and
// the coroutine that it returns, run on whichever thread holds the group's engine stream, which
// admits one call at a time. For everything else, callers hold the event loop's lock.

#include "group/ordered_calls.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "group/mismatch.h"

namespace plait {

OrderedCalls::OrderedCalls(const GroupServices& services, Channel& channel)
    : services_(services),
      channel_(channel),
      stream_(services.engine.make_stream(channel.title())) {}

std::string OrderedCalls::subject() const { return str_format("collective #{}", begun()); }

StalledCall OrderedCalls::stall(const CollectiveContext& context, const Call& call,
                                std::string call_site) const {
  StalledCall stalled =
      StalledCall::in_context(channel_, context, call, subject(), /*numbered=*/true);
  stalled.call_site = std::move(call_site);
  return stalled;
}

StalledCall OrderedCalls::stall_of_current(const CollectiveContext& context) const {
  std::string call_site = current_->completion->known_call_site();
  if (running_) return stall(context, *current_call_, std::move(call_site));
  return {.subject = "a collective",
          .call = current_call_->describe(),
          .waiting = {channel_.self()},
          .missing = {},
          .call_site = std::move(call_site)};
}

CollectiveRoutine OrderedCalls::run(CollectiveContext& context, Call& call) {
  call.pack_inputs();
  const auto sequence = static_cast<uint32_t>(begun());
  const bool agreed = co_await attempt(context, call, sequence);
  if (!agreed) {
    std::optional<Failure> failure = co_await explain_or_retry(context, call, sequence);
    if (failure) co_return failure;
  }
  call.unpack_outputs();
  succeeded_.store(begun(), std::memory_order_relaxed);
  co_return std::nullopt;
}

CollectiveRoutine OrderedCalls::explain_or_retry(CollectiveContext& context, Call& call,
                                                 uint32_t sequence) {
  std::string call_site;
  if (on_caller_) {
    call_site = services_.loop().pending().find_call_site();
  } else {
    co_await Until([this] { return current_->completion->ask_for_call_site(); });
    call_site = current_->completion->known_call_site();
  }
  CollectiveRoutine outcome =
      settle_disagreement(context, channel_, call, sequence, subject(), std::move(call_site),
                          /*shared_sequence=*/sequence);
  co_return co_await outcome;
}

CollectiveRoutine OrderedCalls::begin(CollectiveContext& context, Call& call, bool on_caller) {
  sequence_.store(begun() + 1, std::memory_order_relaxed);
  on_caller_ = on_caller;
  if (!services_.trace.on()) return run(context, call);
  return with_trace(run(context, call), services_.trace, channel_.name(), channel_, context, call,
                    subject());
}

void OrderedCalls::queue(std::shared_ptr<Request> request) {
  queued_.push_back(std::move(request));
  queued_count_.store(queued_.size(), std::memory_order_relaxed);
}

void OrderedCalls::start(const std::shared_ptr<Request>& request, Done done,
                         Seconds group_timeout) {
  // The group has failed while the call was queued, so only its instruction is left to end.
  if (request->completion->done.load(std::memory_order_relaxed)) {
    return services_.loop().defer(
        [done = std::move(done), error = request->completion->error()] { done(error); });
  }
  queued_.erase(std::ranges::find(queued_, request));
  queued_count_.store(queued_.size(), std::memory_order_relaxed);
  current_ = request;
  current_call_ = &current_->call;
  current_->begin(std::move(done));
  current_->completion->start_waiting(services_.loop().now(), group_timeout);
}

void OrderedCalls::start_for_caller(std::shared_ptr<Request> request, Seconds group_timeout) {
  current_ = std::move(request);
  current_call_ = &current_->call;
  current_->completion->start_waiting(services_.loop().now(), group_timeout);
}

void OrderedCalls::adopt(std::shared_ptr<Request> request, const Call& call,
                         CollectiveRoutine routine) {
  current_ = std::move(request);
  current_call_ = &call;
  on_caller_ = false;
  running_.emplace(std::move(routine));
}

bool OrderedCalls::poll(CollectiveContext& context) {
  if (!current_) return false;
  if (!running_) running_.emplace(begin(context, current_->call, /*on_caller=*/false));
  // An adopted call may have ended already.
  if (!running_->done() && !running_->poll()) return false;
  if (running_->done()) finish_current(running_->result());
  return true;
}

void OrderedCalls::finish_current(std::optional<Failure> failure) {
  running_.reset();
  if (after_current_) services_.loop().defer(std::exchange(after_current_, nullptr));
  services_.finish(*std::exchange(current_, nullptr), std::move(failure));
}

std::optional<WaitReport> OrderedCalls::describe(const CollectiveContext& context,
                                                 const PendingOperation& operation) const {
  const auto has_operation = [&](const std::shared_ptr<Request>& request) {
    return &request->completion->operation == &operation;
  };
  if (current_ && has_operation(current_)) {
    StalledCall stalled = stall_of_current(context);
    if (queued() >= kMaxPendingCalls - 1) {
      stalled.detail +=
          str_format("; the group takes no more than its {} pending collectives", kMaxPendingCalls);
    }
    return stalled.report(channel_);
  }
  const auto waiting = std::ranges::find_if(queued_, has_operation);
  if (waiting == queued_.end()) return std::nullopt;
  if (!running_) return awaiting_instructions(services_.engine, channel_, **waiting);
  // The operation is queued behind the running call, so report whom the running call waits for.
  WaitReport report = stall_of_current(context).report(channel_);
  const std::string queued_call =
      with_call_site((*waiting)->call.describe(), (*waiting)->completion->known_call_site());
  report.detail += "; " + queued_call + " is queued behind it";
  report.warns = false;
  return report;
}

void OrderedCalls::check_peers(const CollectiveContext& context) {
  if (!running_ || !peer_lost(channel_, context)) return;
  channel_.fail(stall_of_current(context).peer_lost_failure(channel_, channel_.gone()));
}

void OrderedCalls::fail_all(const Failure& failure) {
  if (current_) finish_current(failure);
  queued_count_.store(0, std::memory_order_relaxed);
  for (const auto& request : std::exchange(queued_, {})) services_.finish(*request, failure);
}

}  // namespace plait
