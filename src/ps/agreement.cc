// The part of Server that spans workers: steps and meetings.
//
// Every server sees each worker's steps, meetings and close in the same order, so all come to the
// same decisions without a word to each other.

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "ps/server.h"

namespace plait::ps {

bool Server::blocked_in_step(const Session& session) const {
  return staleness_ && session.steps - session.answered_steps > *staleness_;
}

void Server::settle() {
  uint64_t slowest = UINT64_MAX;
  uint64_t fastest = 0;
  for (const Session& session : sessions_) {
    if (session.phase == Phase::closed) continue;
    slowest = std::min(slowest, session.steps);
    fastest = std::max(fastest, session.steps);
  }
  if (slowest == UINT64_MAX) return;
  // A step is answered once all have made it, and a worker waits for the answer of an earlier one.
  const auto answer = [&] {
    for (Session& session : sessions_) answer_steps(session, staleness_ ? slowest : session.steps);
  };
  if ((mode_ == Mode::sync ? slowest : fastest) > newest_step_) {
    // Workers may go on while it is applied, since their next requests will see all of it.
    if (!may_refuse_rows()) answer();
    if (mode_ == Mode::sync) apply_step();
    ++newest_step_;
    ++store_.clock;
  }
  answer();
  settle_meeting();
}

void Server::answer_steps(Session& session, uint64_t up_to) {
  for (; session.answered_steps < std::min(up_to, session.steps); ++session.answered_steps) {
    reply(session, Reply::of(0, std::exchange(session.unreported, {})), kStepTag);
    end_wait(session);
  }
}

bool Server::may_refuse_rows() const {
  return std::ranges::any_of(store_.shards | std::views::values,
                             [](const auto& shard) { return shard->spec().max_bytes != 0; });
}

void Server::apply_step() {
  catch_up_fully();
  for (Session& session : std::views::reverse(sessions_)) {  // The first worker's rate wins.
    for (const auto& [table, lr] : std::exchange(session.rates, {})) store_.shard(table).set_lr(lr);
  }
  std::map<uint64_t, GradientSum> totals;
  size_t open = 0;
  for (Session& session : sessions_) {
    if (session.phase != Phase::closed) ++open;
    totals.merge(session.gradients);  // Leaves behind the tables that have a total.
    for (auto& [table, sum] : session.gradients) totals.at(table).add(std::move(sum));
    session.gradients.clear();
  }
  for (auto& [table, total] : totals) {
    Shard& shard = store_.shard(table);
    const Update update = shard.begin_update(1.0 / static_cast<double>(open));
    std::vector<Piece> pieces = std::move(total).take_pieces();
    if (shard.spec().max_bytes == 0) {
      shard.push_later(std::move(pieces), update, store_.clock);
      behind_.push_back(&shard);
      continue;
    }
    const TraceSpan span(link_.trace(), "ps", "apply step");
    size_t refused = 0;
    for (const Piece& piece : pieces) {
      refused += shard.push(piece.keys, piece.values, update, store_.clock);
    }
    if (refused == 0) continue;
    for (Session& session : sessions_) session.unreported = shard.refusal(refused, "trained");
  }
}

// Updates rows of one table, which with their gradients make about `max_bytes` for each thread.
void Server::catch_up(size_t max_bytes) {
  const TraceSpan span(link_.trace(), "ps", "apply step");
  Shard& shard = *behind_.back();
  const Shape& shape = shard.spec().shape;
  const size_t rows = divide_up(max_bytes, (shape.row_floats() + shape.dim) * sizeof(float));
  if (!shard.catch_up(rows * workshop_.pool.size())) behind_.pop_back();
}

void Server::catch_up_fully() {
  constexpr size_t kLargePortionBytes = 4 << 20;
  while (!behind_.empty()) catch_up(kLargePortionBytes);
}

void Server::settle_meeting() {
  if (leader_ != nullptr) return;
  std::map<std::string, std::vector<Rank>> callers;
  std::vector<Session*> present;
  for (Session& session : sessions_) {
    if (session.phase == Phase::closed) continue;
    if (!session.call && !blocked_in_step(session)) return;
    callers[session.call.value_or("step()")].push_back(session.peer);
    if (session.call) present.push_back(&session);
  }
  if (present.empty()) return;

  std::optional<Failure> mismatch;
  if (callers.size() > 1) {
    mismatch = {Failure::Kind::mismatch, "workers disagree on a call that all must make"};
    for (const auto& [call, peers] : callers) {
      mismatch->text += concat("\n  ", describe_ranks(link_.ranks_of(peers)), ": ", call);
    }
  } else {
    leader_ = present.front();
  }
  for (Session* const session : present) {
    reply(*session, Reply::of(session == leader_ ? 1 : 0, mismatch));
    end_wait(*session);
    if (mismatch) session->call.reset();
  }
}

void Server::part(const Reply& outcome) {
  barrier_ended_ |= leader_->call == kBarrierCall;
  const bool loaded = store_.end_chore();
  for (Session& session : sessions_) {
    if (loaded) session.gradients.clear();  // They belong to weights that are gone.
    if (session.call && &session != leader_) reply(session, outcome);
    session.call.reset();
    end_wait(session);
  }
  // Last, since the others wait with no deadline for as long as the leader watches this server.
  reply(*std::exchange(leader_, nullptr), outcome);
}

}  // namespace plait::ps
