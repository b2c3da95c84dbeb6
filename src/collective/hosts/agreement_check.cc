// Checks that all members of a group that spans hosts have made the same call. Each call's
// fingerprint and extent (its kind and its sizes; see call.h) go up to the host's leader (first
// member) through the host's workspace (shared memory), among the leaders by recursive doubling,
// and down again. That route depends on nothing that members might disagree on, and takes at most
// ceil(log2(hosts)) + 1 rounds between hosts. The data of a small reduction or broadcast travels
// with the check, which then completes the call.
//
// All state lives in the call's coroutine, and whoever polls that holds the event loop's lock.

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <optional>
#include <vector>

#include "collective/call_summary.h"
#include "collective/chunk.h"
#include "collective/hosts/hierarchical_call.h"

namespace plait {
namespace {

static_assert(sizeof(CallSummary) <= Workspace::kHeaderPayloadBytes);

// The data that travels with the check, as partial results: values in a form that can be combined
// again without loss (see Partials). A broadcast is treated as a reduction: the bitwise or of the
// root's bytes with the other members' zeros. The payload is empty for any other call, and for one
// that is too large.
class InlinePayload {
 public:
  explicit InlinePayload(const HierarchicalCall& collective) : call_(collective.call) {
    const Tuning& tuning = collective.context.tuning;
    const bool is_broadcast = call_.operation == Operation::broadcast;
    const bool reduces_one_array = reduces(call_.operation) && !has_parts(call_.operation);
    if (!call_.refusal.empty() || !(is_broadcast || reduces_one_array)) return;
    const Partials partials =
        is_broadcast ? Partials(DataType::uint8, ReduceOp::bor, /*ranks=*/1, tuning.isa)
                     : collective.make_partials();
    const size_t count = call_.data.count * (is_broadcast ? size_bytes(call_.type) : 1);
    // Every round carries the whole payload. Between two hosts no algorithm sends less, so the
    // limit is higher there.
    const size_t limit_bytes = std::min(tuning.inline_payload_bytes, tuning.slot_bytes) /
                               (collective.topology.host_count() > 2 ? 4 : 1);
    if (count * partials.partial_bytes() > limit_bytes) return;
    partials_ = partials;
    count_ = count;
    bytes_ = count * partials.partial_bytes();
    const bool is_root = call_.root == collective.self;
    contributes_ = !is_broadcast || is_root;
    gets_result_ = is_broadcast ? !is_root : call_.root == kNoRoot || is_root;
  }

  // Whether the call's data travels with the check.
  bool fits() const { return partials_.has_value(); }
  size_t bytes() const { return bytes_; }

  // Writes this member's contribution.
  void prepare(std::byte* to) const {
    if (bytes_ == 0) return;
    if (contributes_) return partials_->prepare(call_.data.data, to, count_);
    std::memset(to, 0, bytes_);
  }
  // The user's array if it already is this member's contribution, or else null.
  const std::byte* prepared_in_place() const {
    return contributes_ && partials_->prepares_in_place() ? call_.data.data : nullptr;
  }
  // The user's array if the total can be combined straight into it, or else null.
  std::byte* finished_in_place() const {
    return gets_result_ && partials_->finishes_in_place() ? call_.data.data : nullptr;
  }
  void combine(std::span<const void* const> inputs, std::byte* to) const {
    if (bytes_ != 0) partials_->combine(inputs, to, bytes_);
  }
  // Turns the total into the user's result.
  void finish(const std::byte* from) const {
    if (gets_result_) partials_->finish(from, call_.data.data, count_);
  }

 private:
  const Call& call_;
  std::optional<Partials> partials_;
  size_t count_ = 0;
  size_t bytes_ = 0;
  bool contributes_ = false;
  bool gets_result_ = false;
};

// A leader's running total of checks and payloads: over its host, and then over more and more
// hosts.
struct Accumulator {
  const InlinePayload& payload;
  CallSummary check;
  std::byte* slot;  // The leader's send buffer in the workspace.
  // The total so far. It is in the user's array if that saves a copy.
  const std::byte* partials = slot;
  // The user's array, if the total over all hosts may be combined straight into it. It is written
  // only if all agree.
  std::byte* output = nullptr;

  // For a leader without other members on its host.
  void start_alone() {
    output = payload.finished_in_place();
    if (payload.prepared_in_place() == nullptr) return payload.prepare(slot);
    partials = payload.prepared_in_place();
  }

  // Follows the step in which this host's members have published their calls.
  void add_host(CollectiveContext& context) {
    Workspace& workspace = context.workspace;
    check = workspace.summary();
    for (MemberIndex index = 0; index < workspace.size(); ++index) {
      context.inputs[index] = workspace.peer_buffer(index, payload.bytes());
    }
    if (check.differs == 0) payload.combine(context.inputs, slot);
  }

  std::array<Bytes, 2> message() const {
    return {bytes_of(check), Bytes(partials, check.differs == 0 ? payload.bytes() : 0)};
  }
  void send(LeaderStreams& streams, MemberIndex to) const {
    const auto [head, body] = message();
    streams.send_check(to, head, body);
  }

  // Adds a partner's total. Both partners put the lower host's values first, so they get the same
  // bits. `last` says that this completes the total over all hosts.
  void add(Bytes message, bool from_lower, bool last) {
    Reader reader(message);
    check.add(reader.get<CallSummary>());
    if (check.differs != 0) return;
    Reader::require(reader.rest().size() == payload.bytes());
    std::array<const void*, 2> inputs = {partials, reader.rest().data()};
    if (from_lower) std::swap(inputs[0], inputs[1]);
    std::byte* const to = last && output != nullptr && check.agreed() ? output : slot;
    payload.combine(inputs, to);
    partials = to;
  }

  // Replaces the total with another leader's.
  void adopt(Bytes message) {
    Reader reader(message);
    check = reader.get<CallSummary>();
    if (check.differs != 0) return;
    Reader::require(reader.rest().size() == payload.bytes());
    copy_bytes(slot, reader.rest().data(), payload.bytes());
    partials = slot;
  }
};

// Recursive doubling pairs a power of two of hosts. Each extra host beyond those hands its total to
// one of them first, and gets the final total back. For leaders only. Always returns true.
Coroutine<bool> double_recursively(const HierarchicalCall& collective, Accumulator& total) {
  const Topology& topology = collective.topology;
  LeaderStreams& streams = collective.lanes[0];
  const int own = topology.own_host();
  const auto paired =
      static_cast<int>(std::bit_floor(static_cast<unsigned>(topology.host_count())));
  if (own >= paired) {
    const MemberIndex partner = topology.leader(own - paired);
    total.send(streams, partner);
    co_await streams.receive_check(partner, [&](Bytes message) { total.adopt(message); });
    co_return true;
  }
  const bool has_extra = own + paired < topology.host_count();
  const MemberIndex extra = has_extra ? topology.leader(own + paired) : kNoRoot;
  if (has_extra) {
    co_await streams.receive_check(
        extra, [&](Bytes message) { total.add(message, /*from_lower=*/false, /*last=*/false); });
  }
  for (int bit = 1; bit < paired; bit *= 2) {
    const MemberIndex partner = topology.leader(own ^ bit);
    total.send(streams, partner);
    const bool from_lower = (own & bit) != 0;
    const bool last = 2 * bit == paired;
    co_await streams.receive_check(partner, [&total, from_lower, last](Bytes message) {
      total.add(message, from_lower, last);
    });
  }
  if (has_extra) total.send(streams, extra);
  co_return true;
}

// Recursive doubling would take three hosts two rounds. Here each leader sends to both others, and
// adds the totals in the order of recursive doubling: host 0's, host 2's, host 1's. Always returns
// true.
Coroutine<bool> exchange_among_three(const HierarchicalCall& collective, Accumulator& total) {
  const Topology& topology = collective.topology;
  LeaderStreams& streams = collective.lanes[0];
  const int own = topology.own_host();
  for (const int distance : {1, 2}) total.send(streams, topology.leader((own + distance) % 3));
  if (own != 1) {
    co_await streams.receive_check(topology.leader(2 - own), [&](Bytes message) {
      total.add(message, /*from_lower=*/own == 2, /*last=*/false);
    });
    co_await streams.receive_check(topology.leader(1), [&](Bytes message) {
      total.add(message, /*from_lower=*/false, /*last=*/true);
    });
    co_return true;
  }
  const std::vector<std::byte> own_total = concatenate(total.message());
  co_await streams.receive_check(topology.leader(0), [&](Bytes message) {
    // The payloads have one size only if the calls are alike.
    total.check.add(Reader(message).get<CallSummary>());
    if (total.check.differs == 0) total.adopt(message);
  });
  co_await streams.receive_check(topology.leader(2), [&](Bytes message) {
    total.add(message, /*from_lower=*/false, /*last=*/false);
  });
  total.add(own_total, /*from_lower=*/false, /*last=*/true);
  co_return true;
}

}  // namespace

Coroutine<Agreement> agree_across_hosts(const HierarchicalCall& collective) {
  Workspace& workspace = collective.context.workspace;
  const InlinePayload payload(collective);
  const Fingerprint fingerprint = collective.call.fingerprint(collective.sequence);
  const Extent extent = collective.call.extent(collective.self);
  if (!collective.alone_on_host()) {
    workspace.begin(fingerprint, extent);
    payload.prepare(workspace.send_buffer(payload.bytes()));
    co_await workspace.step();
  }
  // The leader publishes the payload's total in its slot, and the CallSummary in its step header:
  // the size passed to send_buffer() chooses between those two. The leader is member 0 of the
  // workspace.
  Accumulator total{payload, CallSummary::of(fingerprint, extent),
                    workspace.send_buffer(workspace.slot_bytes())};
  const bool moves_no_more = payload.fits() || collective.call.operation == Operation::barrier;
  if (collective.is_leader()) {
    if (collective.alone_on_host()) {
      total.start_alone();
    } else {
      total.add_host(collective.context);
    }
    if (!moves_no_more) {
      total.check.round_trip = std::chrono::floor<CallSummary::RoundTrip>(std::min<Duration>(
          collective.lanes.longest_round_trip(collective.topology), CallSummary::RoundTrip::max()));
    }
    Coroutine<bool> exchange = collective.topology.host_count() == 3
                                   ? exchange_among_three(collective, total)
                                   : double_recursively(collective, total);
    co_await exchange;
    std::memcpy(workspace.send_buffer(sizeof(CallSummary)), &total.check, sizeof(CallSummary));
  }
  if (!collective.alone_on_host()) {
    co_await workspace.step();
    std::memcpy(&total.check, workspace.peer_buffer(0, sizeof(CallSummary)), sizeof(CallSummary));
    total.partials = workspace.peer_buffer(0, workspace.slot_bytes());
  }
  if (!total.check.agreed()) co_return Agreement::differs;
  payload.finish(total.partials);
  if (moves_no_more) co_return Agreement::done;
  collective.lanes.fit(total.check.round_trip);
  co_return Agreement::agreed;
}

}  // namespace plait
