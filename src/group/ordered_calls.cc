#include "collective/ordered_calls.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "collective/disagreement.h"

namespace plait {

OrderedCalls::OrderedCalls(const Services& services, Channel& channel)
    : services_(services),
      channel_(channel),
      stream_(services.engine.make_stream(channel.title())) {}

std::string OrderedCalls::subject() const { return concat("collective #", begun()); }

Stall OrderedCalls::stall(const Workbench& bench, const Call& call) const {
  return Stall::on_bench(channel_, bench, call, subject(), true);
}

Run OrderedCalls::run(Workbench& bench, const Call& call) {
  call.pack_inputs();
  const auto sequence = static_cast<uint32_t>(begun());
  const bool agreed = co_await attempt(bench, call, sequence);
  if (agreed) {
    call.unpack_outputs();
    succeeded_.store(begun(), std::memory_order_relaxed);
    co_return std::nullopt;
  }
  std::string site;
  if (ask_call_site_ != nullptr) {
    if (*ask_call_site_) site = (*ask_call_site_)();
  } else if (!current_->completion->token) {  // It is no instruction, so its caller waits.
    wants_call_site_.store(!call_site_, std::memory_order_relaxed);
    co_await Until([this] { return call_site_.has_value(); });
    site = *call_site_;
  }
  Routine<Failure> explanation =
      explain_disagreement(bench, channel_, call, sequence, subject(), std::move(site));
  co_return co_await explanation;
}

Run OrderedCalls::begin(Workbench& bench, const Call& call,
                        const std::function<std::string()>* call_site) {
  sequence_.store(begun() + 1, std::memory_order_relaxed);
  ask_call_site_ = call_site;
  if (!services_.trace.on()) return run(bench, call);
  return traced(run(bench, call), services_.trace, channel_.name(), channel_, bench, call,
                subject());
}

void OrderedCalls::queue(std::shared_ptr<Request> request) {
  queued_.push_back(std::move(request));
  queued_count_.store(queued_.size(), std::memory_order_relaxed);
}

void OrderedCalls::start(const std::shared_ptr<Request>& request, Done done,
                         Seconds group_timeout) {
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

void OrderedCalls::adopt(std::shared_ptr<Request> request, const Call& call, Run routine) {
  current_ = std::move(request);
  current_call_ = &call;
  ask_call_site_ = nullptr;
  running_.emplace(std::move(routine));
}

void OrderedCalls::give_call_site(std::string site) {
  call_site_ = std::move(site);
  wants_call_site_.store(false, std::memory_order_relaxed);
}

bool OrderedCalls::poll(Workbench& bench) {
  if (!current_) return false;
  if (!running_) running_.emplace(begin(bench, current_->call, nullptr));
  if (!running_->poll()) return false;
  if (running_->done()) finish_current(running_->result());
  return true;
}

void OrderedCalls::finish_current(std::optional<Failure> failure) {
  running_.reset();
  wants_call_site_.store(false, std::memory_order_relaxed);
  call_site_.reset();
  if (after_current_) services_.loop().defer(std::exchange(after_current_, nullptr));
  services_.finish(*std::exchange(current_, nullptr), std::move(failure));
}

std::optional<WaitReport> OrderedCalls::describe(const Workbench& bench,
                                                 const PendingOperation& operation) const {
  const auto has_operation = [&](const std::shared_ptr<Request>& request) {
    return &request->completion->operation == &operation;
  };
  if (current_ && has_operation(current_)) {
    Stall stalled = running_
                        ? stall(bench, *current_call_)
                        : Stall{"a collective", current_call_->describe(), {channel_.self()}, {}};
    if (queued() >= kMaxPendingCalls - 1) {
      stalled.detail +=
          concat("; the group takes no more than its ", kMaxPendingCalls, " pending collectives");
    }
    return stalled.report(channel_);
  }
  const auto waiting = std::ranges::find_if(queued_, has_operation);
  if (waiting == queued_.end()) return std::nullopt;
  if (!running_) return awaiting_instructions(services_.engine, channel_, (*waiting)->call);
  // The earlier call is what waits, so its stall is the one to report.
  WaitReport report = stall(bench, *current_call_).report(channel_);
  report.detail += "; " + (*waiting)->call.describe() + " is queued behind it";
  report.warns = false;
  return report;
}

void OrderedCalls::check_peers(const Workbench& bench) {
  if (!running_ || !is_deserted(channel_, bench)) return;
  channel_.fail(stall(bench, *current_call_).deserted(channel_, channel_.gone()));
}

void OrderedCalls::fail_all(const Failure& failure) {
  if (current_) finish_current(failure);
  queued_count_.store(0, std::memory_order_relaxed);
  for (const auto& request : std::exchange(queued_, {})) services_.finish(*request, failure);
}

}  // namespace plait
