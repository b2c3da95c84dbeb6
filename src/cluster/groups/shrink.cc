// One member's part in agreeing on the survivors of a failed group. Members exchange views (lists
// of who still counts), which only narrow, until a quorum holds the same one. To fence a member of
// this host is to make sure that it learns of its exclusion before it could form a second group.
// Callers hold the event loop's lock. shrink.h has the whole argument.

#include "cluster/groups/shrink.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "base/text.h"

namespace plait {
namespace {

// The other members have at least this long to answer a new view, even past the deadline.
constexpr Duration kMinAnswerTime = std::chrono::milliseconds(500);

// Whether `members` are more than `others`, or as many and have the lowest. Both are ascending.
bool outweighs(const std::vector<Rank>& members, const std::vector<Rank>& others) {
  if (members.size() != others.size()) return members.size() > others.size();
  return !members.empty() && members.front() < others.front();
}

}  // namespace

uint64_t Shrink::hash_counted(const View& view) {
  std::string counted;
  for (const MemberState state : view) counted += state == MemberState::counted ? '1' : '0';
  return hash_text(counted);
}

uint64_t Shrink::request_number() const {
  return hash_mix(static_cast<uint64_t>(channel_.id()), 0);
}

// The new view goes out only after a few polls. Until then the members that already hold it seem to
// disagree with this one, so the deadline must wait from now on, and not only from the sending.
void Shrink::demote(MemberIndex member, MemberState to) {
  if (to <= view_[member]) return;
  if (std::exchange(view_[member], to) == MemberState::counted) view_changed_at_ = loop().now();
}

void Shrink::start(const std::vector<Rank>& exclude, std::string name, Seconds timeout,
                   OnFormed on_formed) {
  for (const MemberIndex member : exclude) demote(member, MemberState::excluded);
  resolver_.shrink_alerts().begin(channel_.id(), fail_old_group(exclude));
  running_ = true;
  forced_ = false;
  excludes_late_ = false;
  timeout_ = timeout;
  wait_.start(loop().now(), timeout);
  auto end = [this, then = std::move(on_formed)](Formed outcome) {
    on_end(outcome);
    then(std::move(outcome));
  };
  const auto follows = [this](ProcessId rank) { return on_announcement(rank); };
  resolver_.expect(request_number(), std::move(name), channel_.id(), follows, std::move(end));
  loop().activate(*this);
}

// Members that wait in a call of the group get an error, so that they can join the shrink. Returns
// the failure that has led to the shrink, if any.
std::optional<Failure> Shrink::fail_old_group(const std::vector<Rank>& exclude) {
  const std::string self = roster_.self().describe();
  const std::string group = channel_.title();
  std::vector<Rank> late = channel_.ranks_of(exclude);
  std::erase_if(late, [&](ProcessId rank) { return channel_.departure_of_rank(rank) != nullptr; });
  FailureLog& log = messenger_.failure_log();
  if (!late.empty()) {
    log.note({Failure::Kind::timeout,
              str_format("{} has excluded {} from {}", self, roster_.describe(late), group), late});
  }
  const std::string text = str_format("{} is being shrunk by {}", group, self);
  const Failure* const seen = log.cause(messenger_.rank(), channel_.formed_at());
  if (!channel_.gone().empty()) {
    channel_.fail(consequence_of(channel_.blame(group, channel_.gone()), text));
  } else {
    channel_.fail(seen ? consequence_of(*seen, text) : Failure{Failure::Kind::peer, text});
  }
  if (const Failure* const cause = log.cause(messenger_.rank(), channel_.formed_at())) {
    return *cause;
  }
  Failure failure = channel_.for_other_members(*channel_.failure());
  return failure.ranks.empty() ? std::nullopt : std::optional(std::move(failure));
}

void Shrink::on_end(const Formed& outcome) {
  running_ = false;
  wait_.end();
  loop().remove(*this);
  const auto* const group = std::get_if<Membership>(&outcome);
  resolver_.shrink_alerts().end(channel_.id(), group != nullptr);
  if (group == nullptr) return;
  std::vector<Rank> survivors = group->members;
  std::ranges::sort(survivors);
  std::vector<Rank> left_behind = channel_.members();
  std::erase_if(left_behind, [&](ProcessId rank) {
    return std::ranges::binary_search(survivors, rank) || channel_.departure_of_rank(rank);
  });
  messenger_.failure_log().note_shrink(survivors, left_behind);
}

Failure Shrink::exclusion(MemberIndex by, MemberIndex member) const {
  const ProcessId rank = channel_.members()[by];
  const std::string text = str_format("{} shrinks {} without rank {}", roster_[rank].describe(),
                                      channel_.title(), channel_.members()[member]);
  return {Failure::Kind::peer, text, {rank}};
}

void Shrink::on_survivors(MemberIndex member, Reader& body) {
  const auto view = body.get_list<MemberState>();
  Reader::require(view.size() == view_.size() && std::ranges::max(view) <= MemberState::fenced);
  if (view[channel_.self()] != MemberState::counted) {
    left_out_ = exclusion(member, channel_.self());
    return channel_.leave(*left_out_);
  }
  view_hashes_[member] = hash_counted(view);
  votes_[member] = !body.rest().empty();
  for (MemberIndex each = 0; each < channel_.size(); ++each) demote(each, view[each]);
}

// Returns whether to follow that rank into the group that it has accepted.
bool Shrink::on_announcement(ProcessId rank) {
  Reader::require(channel_.has_member(rank));
  const MemberIndex member = channel_.member_of(rank);
  if (sent_view_.empty() || sent_view_[member] == MemberState::counted) return true;
  moved_on_[member] = true;
  if (is_local(member)) {
    left_out_ = exclusion(member, channel_.self());
    channel_.leave(*left_out_);
  }
  return false;
}

std::vector<Rank> Shrink::counted(bool agreeing) const {
  std::vector<Rank> members;
  for (MemberIndex member = 0; member < channel_.size(); ++member) {
    const bool agrees = view_hashes_[member] == view_hashes_[channel_.self()];
    if (view_[member] == MemberState::counted && agrees == agreeing) members.push_back(member);
  }
  return members;
}

std::vector<Rank> Shrink::possible_others(const std::vector<Rank>& present) const {
  std::vector<Rank> members;
  for (MemberIndex member = 0; member < channel_.size(); ++member) {
    if (!may_go_on(member)) continue;
    if (!std::ranges::binary_search(present, member)) members.push_back(member);
  }
  return members;
}

bool Shrink::is_quorum(const std::vector<Rank>& present) const {
  const std::vector<Rank> others = possible_others(present);
  if (forced_ || present.size() > others.size()) return true;
  const auto is_excluded = [&](MemberIndex each) { return view_[each] == MemberState::excluded; };
  return outweighs(present, others) && std::ranges::all_of(others, is_excluded);
}

bool Shrink::may_live(MemberIndex member) const {
  const Departure* const departure = channel_.departure(member);
  return departure == nullptr || departure->kind == Departure::Kind::unreachable;
}

bool Shrink::may_go_on(MemberIndex member) const {
  if (!moved_on_[member]) return may_live(member) && view_[member] != MemberState::fenced;
  const Departure* const departure = channel_.departure(member);
  return departure == nullptr || departure->kind != Departure::Kind::died;
}

Writer Shrink::view_message() const {
  Writer body;
  body.put_list(view_);
  if (votes_[channel_.self()]) body.put(uint8_t{1});
  return body;
}

// Sends the view to all members, and makes sure that those which it no longer counts learn that.
void Shrink::send_view() {
  std::vector<Rank> evicted;
  for (MemberIndex member = 0; member < channel_.size(); ++member) {
    const bool was_counted = sent_view_.empty() || sent_view_[member] == MemberState::counted;
    if (!was_counted || view_[member] == MemberState::counted) continue;
    if (!is_local(member) && may_live(member)) evicted.push_back(channel_.members()[member]);
  }
  resolver_.evict(request_number(), channel_.id(), evicted);
  sent_view_ = view_;
  channel_.send_to_others(MessageKind::survivors, Urgency::urgent, view_message().bytes());

  const uint64_t hash = hash_counted(view_);
  if (std::exchange(view_hashes_[channel_.self()], hash) == hash) return;
  for (MemberIndex member = 0; member < channel_.size(); ++member) {
    if (view_[member] == MemberState::counted || channel_.departure(member) != nullptr) continue;
    const RequestId request{request_number(), channel_.members()[member]};
    resolver_.refuse(request, exclusion(channel_.self(), member));
  }
  view_changed_at_ = loop().now();
}

// Sends the view to the members on this host that it has newly demoted, ahead of all other members.
// The messages go into rings, the shared-memory queues between two ranks of a host. Returns whether
// there were any such members.
bool Shrink::begin_fencing() {
  const View before = std::exchange(fencing_view_, view_);
  const Writer body = view_message();
  bool sent = false;
  for (MemberIndex member = 0; member < channel_.size(); ++member) {
    if (view_[member] == before[member] || view_[member] == MemberState::fenced) continue;
    if (!is_local(member) || !may_live(member)) continue;
    if (view_[member] == MemberState::excluded && channel_.has_room(member, body.bytes().size())) {
      fencing_.push_back(member);
    }
    channel_.send(member, MessageKind::survivors, Urgency::urgent, body.bytes());
    sent = true;
  }
  EventCount::full_fence();  // Between the writes to their rings and the reads of this rank's.
  // A member with a backlog (messages that did not fit into this rank's ring) cannot be fenced: its
  // own view may be among those.
  std::erase_if(fencing_, [&](MemberIndex member) {
    return messenger_.transport().has_backlog(roster_.peer(channel_.members()[member]));
  });
  if (sent) received_ = messenger_.received();
  return sent;
}

// The loop polls the transport between two calls of this function. So if no message has come since
// the last call, this rank's rings were empty. Then no member of this host had written a view that
// leaves this member out by the time this member wrote its own.
void Shrink::continue_fencing() {
  if (std::exchange(received_, messenger_.received()) != messenger_.received()) return;
  received_.reset();
  for (const MemberIndex member : std::exchange(fencing_, {})) demote(member, MemberState::fenced);
}

// Takes one step: fence, then send the view, then accept the new group once all agree.
bool Shrink::poll() {
  if (left_out_) {
    cancel(*left_out_);
    return true;
  }
  for (const MemberIndex member : channel_.gone()) demote(member, MemberState::left_out);
  if (view_ != fencing_view_ && begin_fencing()) return true;
  if (received_) {
    continue_fencing();
  } else if (view_ != sent_view_) {
    send_view();
  } else {
    const std::vector<Rank> survivors = counted(/*agreeing=*/true);
    if (!counted(/*agreeing=*/false).empty() || !is_quorum(survivors)) return false;
    const bool all_vote =
        std::ranges::all_of(survivors, [&](MemberIndex each) { return votes_[each]; });
    const GroupId id{hash_mix(request_number(), view_hashes_[channel_.self()]) << 1 |
                     (all_vote ? 1 : 0)};
    resolver_.accept(request_number(), id, channel_.ranks_of(survivors));
  }
  return true;
}

void Shrink::tick(Time now) {
  if (excludes_late_ && !forced_) {
    if (const std::optional<Failure> failure = failure_if_cut_off()) return cancel(*failure);
  }
  std::vector<Rank> silent = counted(/*agreeing=*/false);
  std::erase_if(silent, [&](MemberIndex member) { return view_hashes_[member] != 0; });
  if (!channel_.shrinks_in_background()) {
    resolver_.shrink_alerts().alert(channel_.id(), channel_.ranks_of(silent));
  }
  check_deadline(now);
}

// At the deadline, a quorum leaves out the members that do not agree with it, and waits anew.
void Shrink::check_deadline(Time now) {
  if (now < wait_.deadline() || now < view_changed_at_ + kMinAnswerTime) return;
  if (channel_.shrinks_in_background()) return cancel(wait_.timeout_failure());
  if (is_quorum(counted(/*agreeing=*/true))) {
    for (const MemberIndex member : counted(false)) demote(member, MemberState::left_out);
  } else if (!excludes_late_ || !exclude_for_quorum()) {
    Failure failure = wait_.timeout_failure();
    failure.text +=
        "; they may still run, and only a majority of the living may shrink, or the half with the "
        "lowest member if it names the others in exclude. Set force if you know that they will not "
        "go on";
    return cancel(failure);
  }
  wait_.end();
  wait_.start(now, timeout_);
}

// Excludes all members that might go on without the present ones, if a quorum is then in reach.
// Returns whether that has changed the view. Members that share a host with a present one will be
// fenced, and so do not count. If no quorum is in reach it excludes nobody, since excluded members
// could not come back when a partition heals.
bool Shrink::exclude_for_quorum() {
  const std::vector<Rank> present = counted(/*agreeing=*/true);
  const std::vector<Rank> others = possible_others(present);
  const Topology hosts = channel_.topology();
  std::vector<bool> has_present(hosts.host_count());
  for (const MemberIndex member : present) has_present[hosts.host_of(member)] = true;
  std::vector<Rank> unfenced = others;
  std::erase_if(unfenced, [&](MemberIndex member) { return has_present[hosts.host_of(member)]; });
  if (!outweighs(present, unfenced)) return false;
  const View before = view_;
  for (const MemberIndex member : others) demote(member, MemberState::excluded);
  return view_ != before;
}

// The failure of a member that could have no quorum even if all that it can reach answered.
std::optional<Failure> Shrink::failure_if_cut_off() const {
  std::vector<Rank> reachable;
  std::vector<Rank> unreachable;
  for (MemberIndex member = 0; member < channel_.size(); ++member) {
    if (!may_go_on(member)) continue;
    const bool may_answer = channel_.departure(member) == nullptr;
    (may_answer ? reachable : unreachable).push_back(member);
  }
  if (outweighs(reachable, unreachable)) return std::nullopt;
  return channel_.blame(
      str_format("rank {} is cut off from the majority of {}", messenger_.rank(), channel_.title()),
      unreachable);
}

WaitReport Shrink::describe(const PendingOperation& /*operation*/) const {
  const std::vector<Rank> present = counted(/*agreeing=*/true);
  // Members that are left out matter only while there is no quorum without them.
  const std::vector<Rank> missing =
      is_quorum(present) ? counted(/*agreeing=*/false) : possible_others(present);
  return {.subject = "shrinking " + channel_.title(),
          .missing = channel_.ranks_of(missing),
          .who = describe_ranks(channel_.ranks_of(present)),
          .warns = present.front() == channel_.self()};
}

}  // namespace plait
