#include "guard/guarded_job.h"

#include <algorithm>
#include <utility>

namespace plait::guard {

GuardedJob::GuardedRank::GuardedRank(GuardedJob& owner, sim::SimRank& rank)
    : owner(owner), rank(rank) {
  const auto print = [this](std::string_view text) { outcome.printed.emplace_back(text); };
  rank.loop().locked([&] {
    agent.emplace(rank.stack().messenger(), recorder, *this,
                  Policy{owner.mode_, kGracePeriod, std::chrono::seconds(2), print, print});
  });
}

// The device first gets time for its sound calls. The abort then corrupts the rest, and lets it
// run.
void GuardedJob::GuardedRank::on_failure(const Failure& /*failure*/,
                                         const WatchedGroup* /*group*/) {
  outcome.heard = std::min(outcome.heard, rank.now());
  rank.process().timeline().after(std::chrono::milliseconds(500), [this] {
    aborted = true;
    for (const BackendCall* backend_call : std::exchange(stream, {})) {
      corrupt |= backend_call != nullptr;
      outcome.stepped_on_corrupt_data |= corrupt && backend_call == nullptr;
    }
    rank.process().wake();
  });
}

void GuardedJob::GuardedRank::await_device(Time deadline, uint64_t until) {
  rank.process().timeline().after(std::chrono::milliseconds(10), [=, this] {
    if (rank.process().ended()) return;
    const bool drained = launched - stream.size() >= until;
    if (!drained && rank.now() < deadline) return await_device(deadline, until);
    rank.loop().locked([&] { agent->on_probed(drained); });
    rank.process().wake();
  });
}

void GuardedJob::GuardedRank::flush() {
  rank.loop().locked([&] { agent->send_update(); });
}

GuardedJob::GuardedJob(sim::JobOptions options, std::vector<std::vector<Rank>> groups, Mode mode)
    : groups_(std::move(groups)), mode_(mode), job_(std::move(options)) {
  job_.form_world();
  for (sim::SimRank& rank : job_.ranks()) ranks_.emplace_back(*this, rank);
}

void GuardedJob::start(Rank rank, Program program) {
  job_[rank].spawn(run(ranks_[rank], std::move(program)));
}

sim::SimRank::Program GuardedJob::await_guard(GuardedRank& self, WaitState::Kind kind,
                                              RecordPtr record) {
  std::atomic<bool> passed{false};
  const uint64_t wait = self.recorder.begin_wait(kind, std::move(record), 0, false, &passed);
  self.flush();
  co_await Until([&] { return passed || self.recorder.job_has_failed(); });
  self.recorder.end_wait(wait);
  co_return passed.load();
}

sim::SimRank::Program GuardedJob::run(GuardedRank& self, Program program) {
  Recorder& recorder = self.recorder;
  const auto has_failed = [&] { return mode_ != Mode::warn && recorder.has_failure(); };
  for (const Action& action : program) {
    if (action.delay > Duration::zero()) co_await self.rank.sleep(action.delay);
    if (has_failed()) break;
    if (action.group < 0) {
      if (mode_ != Mode::warn) co_await await_guard(self, WaitState::Kind::verification, nullptr);
      if (has_failed()) break;
      ++self.outcome.steps;
      launch(self, nullptr);
      continue;
    }
    std::shared_ptr<WatchedGroup>& group = self.groups[action.group];
    const std::string name = std::to_string(action.group);
    if (!group) {
      group = recorder.watch(name, name, groups_[action.group], self.rank.rank());
    }
    const RecordPtr record = recorder.record(group, action.call, "", self.rank.now(), 0);
    BackendCall& backend_call = backend_call_of(self, action);
    if (mode_ == Mode::strict) {
      const bool passed = co_await await_guard(self, WaitState::Kind::launch, record);
      if (!passed) break;
    }
    if (recorder.wants_flush()) self.flush();
    launch(self, &backend_call);
    if (!action.is_awaited) continue;
    if (!action.call.on_device) {
      const uint64_t wait = recorder.begin_wait(WaitState::Kind::backend, record, 0);
      co_await Until([&] { return self.stream.empty(); });
      recorder.end_wait(wait);
    }
    if (!has_failed()) recorder.complete(record);
  }
  co_await Until([&] { return self.stream.empty(); });
  if (!has_failed()) co_await await_guard(self, WaitState::Kind::verification, nullptr);
  if (has_failed()) self.outcome.failure = recorder.take_failure(nullptr);
  if (has_failed() && !recorder.job_has_failed()) {
    self.rank.loop().locked([&] { self.agent->abandon_calls(); });
  }
  self.rank.exit();
  co_return true;
}

GuardedJob::BackendCall& GuardedJob::backend_call_of(GuardedRank& self, const Action& action) {
  const Call& call = action.call;
  const std::vector<Rank>& members = groups_[action.group];
  Rank from = -1;
  Rank to = -1;
  if (is_transfer(call.operation)) {
    from = self.rank.rank();
    to = members[call.peer];
    if (call.operation == Operation::recv) std::swap(from, to);
  }
  const int number = ++self.counts[{action.group, from, to}];
  BackendCall& backend_call = backend_calls_
                                  .try_emplace({action.group, from, to, number},
                                               from < 0 ? members.size() : 2, shape_of(call), from)
                                  .first->second;
  backend_call.differs |= backend_call.shape != shape_of(call);
  if (++backend_call.made == backend_call.size && backend_call.differs) {
    mismatch_made_ = std::min(mismatch_made_, self.rank.now());
  }
  return backend_call;
}

void GuardedJob::launch(GuardedRank& self, BackendCall* backend_call) {
  if (self.aborted) return;
  ++self.launched;
  self.stream.push_back(backend_call);
  if (self.stream.size() == 1) run_stream(self.rank.rank());
}

void GuardedJob::run_stream(Rank first) {
  for (std::vector<Rank> pending = {first}; !pending.empty();) {
    GuardedRank& self = ranks_[pending.back()];
    pending.pop_back();
    for (; !self.stream.empty() && self.stream.front() == nullptr; self.stream.pop_front()) {
      self.outcome.stepped_on_corrupt_data |= self.corrupt;
    }
    self.rank.process().wake();
    if (self.stream.empty()) continue;
    BackendCall& backend_call = *self.stream.front();
    backend_call.ready.push_back(self.rank.rank());
    const auto has_quit = [&](Rank rank) {
      return ranks_[rank].rank.process().ended() || ranks_[rank].stream.empty() ||
             ranks_[rank].stream.front() != &backend_call;
    };
    if (backend_call.ready.size() < backend_call.size ||
        std::ranges::any_of(backend_call.ready, has_quit))
      continue;
    const bool corrupts =
        backend_call.differs ||
        std::ranges::any_of(backend_call.ready, [&](Rank rank) { return ranks_[rank].corrupt; });
    for (const Rank rank : std::exchange(backend_call.ready, {})) {
      ranks_[rank].corrupt |= corrupts && rank != backend_call.sender;
      ranks_[rank].stream.pop_front();
      pending.push_back(rank);
    }
  }
}

}  // namespace plait::guard
