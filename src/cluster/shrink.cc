#include "cluster/shrink.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "base/text.h"

namespace plait {
namespace {

// Nobody is left out for not echoing a view that is younger than this.
constexpr Duration kEchoTime = std::chrono::milliseconds(500);

}  // namespace

Shrink::Shrink(Channel& channel, Resolver& resolver)
    : channel_(channel),
      resolver_(resolver),
      view_(channel.size()),
      heard_(channel.size()),
      warned_view_(view_),
      wait_(channel.messenger().loop().pending(), *this, PendingOperation::Kind::blocking) {}

uint64_t Shrink::hash_counted(const View& view) {
  std::string counted;
  for (const Standing standing : view) counted += standing == Standing::counted ? '1' : '0';
  return hash_text(counted);
}

uint64_t Shrink::ticket() const { return hash_mix(static_cast<uint64_t>(channel_.id()), 0); }

void Shrink::raise(Rank member, Standing standing) {
  view_[member] = std::max(view_[member], standing);
}

void Shrink::start(const std::vector<Rank>& exclude, std::string name, Seconds timeout,
                   OnFormed on_formed) {
  Messenger& messenger = channel_.messenger();
  for (const Rank member : exclude) raise(member, Standing::excluded);
  resolver_.shrink_notices().begin(channel_.id(), break_group(exclude));
  running_ = true;
  forced_ = false;
  timeout_ = timeout;
  wait_.start(messenger.loop().now(), timeout);
  resolver_.expect(ticket(), std::move(name), [this, then = std::move(on_formed)](Formed outcome) {
    on_end(outcome);
    then(std::move(outcome));
  });
  messenger.loop().activate(*this);
}

// Members that wait in a call of the group must hear that they have to follow. Returns the failure
// that has led to the shrink, if any.
std::optional<Failure> Shrink::break_group(const std::vector<Rank>& exclude) {
  Messenger& messenger = channel_.messenger();
  const std::string shrinker = messenger.roster()[messenger.rank()].describe();
  std::vector<Rank> late = channel_.ranks_of(exclude);
  std::erase_if(late, [&](Rank rank) { return channel_.departure_of_rank(rank) != nullptr; });
  FailureLog& log = messenger.failures();
  if (!late.empty()) {
    log.note(
        {Failure::Kind::timeout,
         concat(shrinker, " has excluded ", messenger.describe(late), " from ", channel_.title()),
         late});
  }
  const std::string news = concat(channel_.title(), " is being shrunk by ", shrinker);
  const Failure* const seen = log.cause(messenger.rank(), channel_.formed_at());
  if (!channel_.gone().empty()) {
    channel_.fail(consequence_of(channel_.blame(channel_.title(), channel_.gone()), news));
  } else {
    channel_.fail(seen != nullptr ? consequence_of(*seen, news)
                                  : Failure{Failure::Kind::peer, news});
  }
  if (const Failure* const cause = log.cause(messenger.rank(), channel_.formed_at())) return *cause;
  Failure told = channel_.as_told(*channel_.failure());
  return told.ranks.empty() ? std::nullopt : std::optional(std::move(told));
}

void Shrink::on_end(const Formed& outcome) {
  running_ = false;
  wait_.end();
  channel_.messenger().loop().remove(*this);
  const auto* const group = std::get_if<Membership>(&outcome);
  resolver_.shrink_notices().end(channel_.id(), group != nullptr);
  if (group == nullptr) return;
  std::vector<Rank> survivors = group->members;
  std::ranges::sort(survivors);
  std::vector<Rank> left_behind = channel_.members();
  std::erase_if(left_behind, [&](Rank rank) {
    return std::ranges::binary_search(survivors, rank) ||
           channel_.departure_of_rank(rank) != nullptr;
  });
  channel_.messenger().failures().note_shrink(survivors, left_behind);
}

void Shrink::cancel(const Failure& failure) { resolver_.cancel(ticket(), failure); }

Failure Shrink::exclusion(Rank by, Rank member) const {
  const Rank rank = channel_.members()[by];
  return {Failure::Kind::peer,
          concat(channel_.messenger().roster()[rank].describe(), " shrinks ", channel_.title(),
                 " without rank ", channel_.members()[member]),
          {rank}};
}

void Shrink::on_survivors(Rank member, Reader& body) {
  const auto view = body.get_list<Standing>();
  Reader::require(view.size() == view_.size() && std::ranges::max(view) <= Standing::fenced);
  if (view[channel_.self()] != Standing::counted) {
    left_out_ = exclusion(member, channel_.self());
    return channel_.leave(*left_out_);
  }
  heard_[member] = hash_counted(view);
  for (Rank each = 0; each < channel_.size(); ++each) raise(each, view[each]);
}

// The members in the view that have, or have not, told the same view.
std::vector<Rank> Shrink::counted(bool agreeing) const {
  std::vector<Rank> members;
  for (Rank member = 0; member < channel_.size(); ++member) {
    const bool agrees = heard_[member] == heard_[channel_.self()];
    if (view_[member] == Standing::counted && agrees == agreeing) members.push_back(member);
  }
  return members;
}

std::vector<Rank> Shrink::rivals(const std::vector<Rank>& present) const {
  std::vector<Rank> members;
  for (Rank member = 0; member < channel_.size(); ++member) {
    if (may_live(member) && view_[member] != Standing::fenced &&
        !std::ranges::binary_search(present, member)) {
      members.push_back(member);
    }
  }
  return members;
}

bool Shrink::is_quorum(const std::vector<Rank>& present) const {
  const std::vector<Rank> others = rivals(present);
  if (forced_ || present.size() > others.size()) return true;
  return present.size() == others.size() && present.front() < others.front() &&
         std::ranges::all_of(
             others, [&](Rank member) { return view_[member] == Standing::excluded; });
}

bool Shrink::is_near(Rank member) const {
  const Sites& sites = channel_.messenger().sites();
  return sites.of(channel_.members()[member]) == sites.of(channel_.messenger().rank());
}

bool Shrink::may_live(Rank member) const {
  const Departure* const departure = channel_.departure(member);
  return departure == nullptr || departure->kind == Departure::Kind::unreachable;
}

void Shrink::tell_view() {
  std::vector<Rank> remote;
  for (Rank member = 0; member < channel_.size(); ++member) {
    const bool was_counted = told_view_.empty() || told_view_[member] == Standing::counted;
    if (was_counted && view_[member] != Standing::counted && !is_near(member) && may_live(member)) {
      remote.push_back(channel_.members()[member]);
    }
  }
  resolver_.turn_out_remote(ticket(), channel_.id(), remote);
  told_view_ = view_;
  channel_.send_to_others(MessageKind::survivors, Urgency::urgent,
                          Writer().put_list(view_).bytes());
}

// Sends the view to the members on this host whose standing has risen. Says whether there were any.
bool Shrink::warn_neighbours() {
  const View before = std::exchange(warned_view_, view_);
  const Writer body = Writer().put_list(view_);
  bool warned = false;
  for (Rank member = 0; member < channel_.size(); ++member) {
    const Standing standing = view_[member];
    if (standing == before[member] || standing == Standing::fenced || !is_near(member) ||
        !may_live(member)) {
      continue;
    }
    if (standing == Standing::excluded && channel_.has_room(member, body.bytes().size())) {
      fencing_.push_back(member);
    }
    channel_.send(member, MessageKind::survivors, Urgency::urgent, body.bytes());
    warned = true;
  }
  Bell::full_fence();  // Between the writes to their rings and the reads of this rank's.
  // The view of a member with a backlog may be there, and not in the ring.
  Messenger& messenger = channel_.messenger();
  std::erase_if(fencing_, [&](Rank member) {
    return messenger.transport().has_backlog(messenger.peer(channel_.members()[member]));
  });
  return warned;
}

// The transport is polled between two calls, so an unchanged count means that the rings were empty.
void Shrink::fence() {
  const uint64_t received = channel_.messenger().received();
  if (std::exchange(received_, received) != received) return;
  received_.reset();
  for (const Rank member : std::exchange(fencing_, {})) raise(member, Standing::fenced);
}

bool Shrink::poll() {
  if (left_out_) {
    cancel(*left_out_);
    return true;
  }
  for (const Rank member : channel_.gone()) raise(member, Standing::left_out);
  if (view_ != warned_view_ && warn_neighbours()) {
    received_ = channel_.messenger().received();
    return true;
  }
  if (received_) {
    fence();
    return true;
  }
  if (view_ != told_view_) {
    tell_view();
    const uint64_t view_hash = hash_counted(view_);
    if (std::exchange(heard_[channel_.self()], view_hash) == view_hash) return true;
    for (Rank member = 0; member < channel_.size(); ++member) {
      if (view_[member] == Standing::counted || channel_.departure(member) != nullptr) continue;
      resolver_.turn_out(ticket(), channel_.members()[member], exclusion(channel_.self(), member));
    }
    told_at_ = channel_.messenger().loop().now();
    return true;
  }
  const std::vector<Rank> survivors = counted(true);
  if (!counted(false).empty() || !is_quorum(survivors)) return false;
  resolver_.announce(ticket(), GroupId{hash_mix(ticket(), heard_[channel_.self()])},
                     channel_.ranks_of(survivors));
  return true;
}

void Shrink::tick(Time now) {
  std::vector<Rank> absent = counted(false);
  std::erase_if(absent, [&](Rank member) { return heard_[member] != 0; });
  resolver_.shrink_notices().tell(channel_.id(), channel_.ranks_of(absent));
  check_deadline(now);
}

void Shrink::on_timeout(PendingOperation& /*operation*/) {
  check_deadline(channel_.messenger().loop().now());
}

void Shrink::check_deadline(Time now) {
  if (now < wait_.deadline() || now < told_at_ + kEchoTime) return;
  if (!is_quorum(counted(true))) {
    Failure failure = wait_.timeout_failure();
    failure.text +=
        "; they may still run, and only a majority of the living may shrink, or the half with the "
        "lowest member if it names the others in exclude. Set force if you know that they will not "
        "go on";
    return cancel(failure);
  }
  for (const Rank member : counted(false)) raise(member, Standing::left_out);
  wait_.end();
  wait_.start(now, timeout_);
}

WaitReport Shrink::describe(const PendingOperation& /*operation*/) const {
  const std::vector<Rank> present = counted(true);
  // Those that are left out matter only while there is no quorum without them.
  return {.subject = "shrinking " + channel_.title(),
          .missing = channel_.ranks_of(is_quorum(present) ? counted(false) : rivals(present)),
          .who = describe_ranks(channel_.ranks_of(present)),
          .warns = present.front() == channel_.self()};
}

}  // namespace plait
