// Checks that all members of a group that spans hosts have made the same call. Each call's
// fingerprint and extent (its kind and its sizes; see call.h) go up to the host's leader (first
// member) through the host's workspace (shared memory), among the leaders by recursive doubling,
// and down again. That route depends on nothing that members might disagree on, and takes at most
// ceil(log2(hosts)) + 1 rounds between hosts. The data of a small reduction or broadcast travels
// with the check, which then completes the call.
//
// All state lives in the call's coroutine, and whoever polls that holds the event loop's lock.

#include <array>
#include <bit>
#include <optional>

#include "collective/chunk.h"
#include "collective/hosts/hierarchical_call.h"

namespace plait {
namespace {

// The comparison of some members' calls so far. It travels between leaders.
struct CheckResult {
  Fingerprint fingerprint;
  uint32_t differs;  // 0 or 1.
  Extent extent;

  void add(const CheckResult& other) {
    const bool counts_differ =
        extent.count != other.extent.count && !has_parts(fingerprint.operation);
    if (other.differs != 0 || fingerprint != other.fingerprint || counts_differ) differs = 1;
    extent.balance += other.extent.balance;
  }
  bool agreed() const { return differs == 0 && extent.balance == 0; }
};
static_assert(sizeof(CheckResult) <= Workspace::kHeaderPayloadBytes);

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
                     : Partials(call_.type, call_.reduction, collective.size, tuning.isa);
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
  CheckResult check;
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
    for (MemberIndex index = 0; index < workspace.size(); ++index) {
      if (index > 0) check.add({workspace.fingerprint(index), 0, workspace.extent(index)});
      context.inputs[index] = workspace.peer_buffer(index, payload.bytes());
    }
    if (check.differs == 0) payload.combine(context.inputs, slot);
  }

  void send(LeaderStreams& streams, MemberIndex to) const {
    streams.send_check(to, bytes_of(check), {partials, check.differs == 0 ? payload.bytes() : 0});
  }

  // Adds a partner's total. Both partners put the lower host's values first, so they get the same
  // bits. `last` says that this completes the total over all hosts.
  void add(Bytes message, bool from_lower, bool last) {
    Reader reader(message);
    check.add(reader.get<CheckResult>());
    if (check.differs != 0) return;
    Reader::require(reader.rest().size() == payload.bytes());
    std::array<const void*, 2> inputs = {partials, reader.rest().data()};
    if (from_lower) std::swap(inputs[0], inputs[1]);
    std::byte* const to = last && output != nullptr && check.agreed() ? output : slot;
    payload.combine(inputs, to);
    partials = to;
  }

  // Replaces the total with the final one, which another leader has computed.
  void adopt(Bytes message) {
    Reader reader(message);
    check = reader.get<CheckResult>();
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
  LeaderStreams& streams = collective.streams;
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
  // The leader publishes the payload's total in its slot, and the CheckResult in its step header:
  // the size passed to send_buffer() chooses between those two. The leader is member 0 of the
  // workspace.
  Accumulator total{payload,
                    {fingerprint, /*differs=*/fingerprint.refused, extent},
                    workspace.send_buffer(workspace.slot_bytes())};
  if (collective.is_leader()) {
    if (collective.alone_on_host()) {
      total.start_alone();
    } else {
      total.add_host(collective.context);
    }
    co_await double_recursively(collective, total);
    std::memcpy(workspace.send_buffer(sizeof(CheckResult)), &total.check, sizeof(CheckResult));
  }
  if (!collective.alone_on_host()) {
    co_await workspace.step();
    std::memcpy(&total.check, workspace.peer_buffer(0, sizeof(CheckResult)), sizeof(CheckResult));
    total.partials = workspace.peer_buffer(0, workspace.slot_bytes());
  }
  if (!total.check.agreed()) co_return Agreement::differs;
  payload.finish(total.partials);
  const bool done = payload.fits() || collective.call.operation == Operation::barrier;
  co_return done ? Agreement::done : Agreement::agreed;
}

}  // namespace plait
