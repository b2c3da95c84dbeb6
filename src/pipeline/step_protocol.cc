// Begins and ends a pipeline's step on all ranks together: they agree on the number of
// micro-batches, exchange one last packet each, and throw the same error if any has failed.
// Callers hold Driver's mutex, which guards all state here.

#include "pipeline/step_protocol.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/text.h"
#include "base/variants.h"
#include "pipeline/wait_graph.h"

namespace plait::pipeline {
namespace {

constexpr size_t kMaxReasonBytes = 16 << 10;

bool has_source_on(const Plan& plan, MemberIndex member) {
  return std::ranges::any_of(plan.nodes, [&](const Plan::Node& node) {
    return node.kind == Plan::Kind::source && node.placement.rank == member;
  });
}

}  // namespace

StepProtocol::StepProtocol(const Plan& plan, Options options)
    : plan_(plan),
      options_(std::move(options)),
      has_source_(has_source_on(plan, options_.self)),
      scheduler_(plan, options_.self, &options_.sender, options_.wakeup) {}

void StepProtocol::begin(std::optional<int64_t> microbatches) {
  scheduler_.reset(++step_);
  counts_.clear();
  failures_.clear();
  received_last_.assign(options_.members.size(), false);
  received_last_[options_.self] = true;
  awaited_peers_ = static_cast<int>(options_.members.size()) - 1;
  sent_last_ = false;

  if (!microbatches) {
    if (has_source_) refuse("it has a source, and must give the number of micro-batches");
  } else if (std::optional<std::string> reason = why_invalid_count(*microbatches)) {
    refuse(std::move(*reason));
  } else {
    send_to_all({Packet::Kind::count, 0, step_, *microbatches});
    on_count(options_.self, *microbatches);
  }
  send_last_if_due();
}

// The first count starts the firings, and a later one that differs stops them.
void StepProtocol::on_count(MemberIndex member, int64_t microbatches) {
  counts_[member] = microbatches;
  const std::optional<int64_t>& known = scheduler_.microbatches();
  if (known && *known != microbatches) scheduler_.stop();
  if (known || scheduler_.stopped()) return;
  // An amplifier fires once for several messages, so whether its buffers deadlock depends on the
  // count.
  if (options_.fixed_order || plan_.has(Plan::Kind::amplifier)) {
    if (!dry_run_ || dry_run_->microbatches != microbatches) dry_run_.emplace(plan_, microbatches);
    if (!dry_run_->deadlock.empty()) return refuse(dry_run_->deadlock);
  }
  scheduler_.schedule(microbatches, options_.fixed_order ? &dry_run_->orders : nullptr);
}

void StepProtocol::receive(MemberIndex peer, Packet packet) {
  Reader::require(packet.step == step_ && awaits(peer));
  switch (packet.kind) {
    case Packet::Kind::count:
      Reader::require(packet.number >= 0 && packet.number <= kMaxMicrobatches);
      on_count(peer, packet.number);
      break;
    case Packet::Kind::message:
      return scheduler_.receive_message(packet);
    case Packet::Kind::credit:
      return scheduler_.receive_credits(packet);
    case Packet::Kind::loop_over:
      scheduler_.on_remote_loop_over();
      break;
    case Packet::Kind::done:
    case Packet::Kind::refused:
    case Packet::Kind::node_failed:
      Reader::require(packet.subject < plan_.nodes.size());
      received_last_[peer] = true;
      --awaited_peers_;
      if (packet.kind != Packet::Kind::done) on_failure(peer, std::move(packet));
  }
  send_last_if_due();
}

// Says why an output of the firing cannot go to its consumer's rank, if one cannot.
std::optional<std::string> StepProtocol::check_outputs(const Actor& actor) const {
  for (size_t i = 0; i < actor.outputs.size(); ++i) {
    const uint32_t edge = actor.node->outputs[i];
    if (scheduler_.is_local(plan_.edges[edge].to)) continue;
    if (const auto reason = why_unsendable(actor.outputs[i])) {
      return str_format("its message on the edge {} {}", plan_.describe_edge(edge), *reason);
    }
  }
  return std::nullopt;
}

void StepProtocol::end_run(uint32_t thread, Actor* fired, std::optional<std::string> error) {
  if (fired != nullptr) {
    if (!error) error = check_outputs(*fired);
    if (error) {
      Packet failure{Packet::Kind::node_failed, fired->id, step_, fired->firing.microbatch};
      failure.message.note = shorten(*error, kMaxReasonBytes);
      on_failure(options_.self, std::move(failure));
    } else {
      scheduler_.finish(*fired);
    }
  }
  scheduler_.end_run(thread);
  send_last_if_due();
}

void StepProtocol::refuse(std::string reason) {
  on_failure(options_.self, {Packet::Kind::refused, 0, step_, 0, 0, {.note = std::move(reason)}});
}

// Only a member's first failure counts.
void StepProtocol::on_failure(MemberIndex member, Packet failure) {
  failures_.emplace(member, std::move(failure));
  scheduler_.stop();
}

void StepProtocol::send_to_all(const Packet& packet) {
  for (MemberIndex peer = 0; peer < std::ssize(options_.members); ++peer) {
    if (peer != options_.self) options_.sender.send(peer, packet);
  }
}

// A running firing may still fail, so the last packet waits for it.
void StepProtocol::send_last_if_due() {
  if (sent_last_ || scheduler_.is_firing()) return;
  if (!scheduler_.stopped() && !scheduler_.all_finished()) return;
  sent_last_ = true;
  const auto own = failures_.find(options_.self);
  send_to_all(own != failures_.end() ? own->second : Packet{Packet::Kind::done, 0, step_});
}

// Counts that differ are reported first, and else the failure of the lowest member.
void StepProtocol::end() {
  if (!scheduler_.stopped()) return;
  scheduler_.clear();
  Variants counts;
  for (const auto& [member, count] : counts_) {
    counts.add(options_.members[member], std::to_string(count));
  }
  if (!counts.agree()) {
    throw MismatchError(
        str_format("ranks disagree on the micro-batches of step {}{}", step_, counts.describe()));
  }
  const auto& [member, failure] = *failures_.begin();
  const ProcessId rank = options_.members[member];
  if (failure.kind == Packet::Kind::refused) {
    throw ArgumentError(
        str_format("rank {} refused step {}: {}", rank, step_, failure.message.note));
  }
  const std::string& name = plan_.nodes[failure.subject].name;
  throw NodeError(str_format("node {} on rank {} failed at micro-batch {} of step {}: {}",
                             quote(name), rank, failure.number, step_, failure.message.note),
                  rank, name);
}

StepProtocol::Waits StepProtocol::waits() const {
  const WaitGraph graph(plan_, scheduler_);
  std::set<Rank> ranks;
  for (const MemberIndex peer : graph.awaited_peers()) ranks.insert(options_.members[peer]);
  // If no node waits for a peer, this rank may be waiting for a count or for last packets.
  if (ranks.empty() && (sent_last_ || !scheduler_.microbatches())) {
    for (MemberIndex peer = 0; peer < std::ssize(options_.members); ++peer) {
      if (awaits(peer)) ranks.insert(options_.members[peer]);
    }
  }
  return {{ranks.begin(), ranks.end()}, graph.describe_some()};
}

}  // namespace plait::pipeline
