// Matches collectives by key. Members send `key_ready` to the group's leader (its lowest rank),
// which sends `key_go` to all once everyone has the key ready; the calls then run in that order.
// For warnings and timeouts, a member sends `key_query`, and the leader's `key_waiting` says who is
// missing. Messages name a key by its hash. Callers hold the event loop's lock, which guards all
// state.

#include "group/keyed_calls.h"

#include <algorithm>
#include <utility>

#include "group/collective_trace.h"

namespace plait {

void KeyedCalls::submit(KeyedRequest request) {
  const uint64_t key = request.hash;
  waiting_by_key_[key].push_back(waiting_.insert(waiting_.end(), std::move(request)));
  if (channel_.self() == channel_.leader()) return on_ready(channel_.self(), key);
  channel_.send(channel_.leader(), MessageKind::key_ready, Urgency::lazy, bytes_of(key));
}

void KeyedCalls::on_message(MemberIndex member, MessageKind kind, Reader& body) {
  const auto key = body.get<uint64_t>();
  if (kind == MessageKind::key_ready) {
    on_ready(member, key);
  } else if (kind == MessageKind::key_go) {
    on_go(key);
  } else if (kind == MessageKind::key_query) {
    channel_.send(member, MessageKind::key_waiting, Urgency::lazy, bytes_of(key),
                  Writer().put_list(not_ready(key)).bytes());
  } else {
    auto missing = body.get_list<Rank>();
    const auto is_member = [&](Rank index) { return index >= 0 && index < channel_.size(); };
    Reader::require(kind == MessageKind::key_waiting && std::ranges::all_of(missing, is_member));
    if (waiting_by_key_.contains(key)) reported_missing_[key] = std::move(missing);
  }
}

// On the leader only.
void KeyedCalls::on_ready(MemberIndex member, uint64_t key) {
  const auto entry = ready_counts_.try_emplace(key).first;
  ReadyCounts& counts = entry->second;
  counts.ready.resize(channel_.size());
  if (counts.ready[member]++ == 0) ++counts.members_ready;
  if (counts.members_ready < channel_.size()) return;
  channel_.send_to_others(MessageKind::key_go, Urgency::lazy, bytes_of(key));
  for (uint32_t& ready : counts.ready) {
    if (--ready == 0) --counts.members_ready;
  }
  if (counts.members_ready == 0) ready_counts_.erase(entry);
  on_go(key);
}

void KeyedCalls::on_go(uint64_t key) {
  const auto entry = waiting_by_key_.find(key);
  Reader::require(entry != waiting_by_key_.end());
  matched_.splice(matched_.end(), waiting_, entry->second.front());
  entry->second.pop_front();
  if (entry->second.empty()) waiting_by_key_.erase(entry);
  if (!reported_missing_.empty()) reported_missing_.erase(key);
}

// On the leader only: the members that have yet to issue a key that another member has ready.
std::vector<Rank> KeyedCalls::not_ready(uint64_t key) const {
  std::vector<Rank> members;
  const auto counts = ready_counts_.find(key);
  for (MemberIndex member = 0; counts != ready_counts_.end() && member < channel_.size();
       ++member) {
    if (counts->second.ready[member] == 0) members.push_back(member);
  }
  return members;
}

bool KeyedCalls::poll(CollectiveContext& context) {
  if (matched_.empty()) return false;
  if (!running_) {
    KeyedRequest& request = matched_.front();
    CollectiveRoutine run = resolution_.run(context, request);
    running_.emplace(!services_.trace.on()
                         ? std::move(run)
                         : with_trace(std::move(run), services_.trace, channel_.name() + ", keyed",
                                      channel_, context, request.call, request.subject()));
  }
  if (!running_->poll()) return false;
  if (!running_->done()) return true;
  std::optional<Failure> failure = running_->result();
  running_.reset();
  services_.finish(matched_.front(), std::move(failure));
  matched_.pop_front();
  return true;
}

StalledCall KeyedCalls::stall(const CollectiveContext& context, const KeyedRequest& request) const {
  const bool is_matched = std::ranges::any_of(matched_, [&](auto& r) { return &r == &request; });
  StalledCall stalled = is_matched ? StalledCall::in_context(channel_, context, request.call,
                                                             request.subject(), /*numbered=*/false)
                                   : stall_of_unmatched(request);
  stalled.call_site = request.completion->known_call_site();
  return stalled;
}

StalledCall KeyedCalls::stall_of_unmatched(const KeyedRequest& request) const {
  StalledCall stall{request.subject(), request.call.describe(), {}, {}};
  if (channel_.self() == channel_.leader()) {
    stall.missing = not_ready(request.hash);
  } else if (reported_missing_.contains(request.hash)) {
    stall.missing = reported_missing_.at(request.hash);
  } else if (!reported_missing_.empty()) {  // The leader answers, but was not asked about this key.
    stall.waiting = {channel_.self()};
    return stall;
  } else {
    stall.waiting = {channel_.self()};
    stall.missing = {channel_.leader()};
    stall.detail = ", which leads the group and has not said who is missing";
    return stall;
  }
  for (MemberIndex member = 0; member < channel_.size(); ++member) {
    if (member == channel_.self() || !std::ranges::binary_search(stall.missing, member)) {
      stall.waiting.push_back(member);
    }
  }
  return stall;
}

// An unmatched call needs every member. A running one may already have all that it needs from the
// members that have died or left.
void KeyedCalls::check_peers(const CollectiveContext& context) {
  if (pending() == 0 || (running() && !(started() && peer_lost(channel_, context)))) return;
  const KeyedRequest& request = matched_.empty() ? waiting_.front() : matched_.front();
  channel_.fail(stall(context, request).peer_lost_failure(channel_, channel_.gone()));
}

// Asks only about two calls: the oldest, which is the next to warn, and the next to time out.
void KeyedCalls::tick() {
  if (waiting_.empty() || channel_.self() == channel_.leader()) return;
  const uint64_t oldest = waiting_.front().hash;
  const uint64_t most_urgent = std::ranges::min_element(waiting_, {}, [](const KeyedRequest& call) {
                                 return call.completion->operation.deadline();
                               })->hash;
  channel_.send(channel_.leader(), MessageKind::key_query, Urgency::urgent, bytes_of(oldest));
  if (most_urgent == oldest) return;
  channel_.send(channel_.leader(), MessageKind::key_query, Urgency::urgent, bytes_of(most_urgent));
}

std::optional<WaitReport> KeyedCalls::describe(const CollectiveContext& context,
                                               const PendingOperation& operation) const {
  for (const Requests* requests : {&matched_, &waiting_}) {
    for (const KeyedRequest& request : *requests) {
      if (&request.completion->operation == &operation)
        return stall(context, request).report(channel_);
    }
  }
  return std::nullopt;
}

void KeyedCalls::fail_all(const Failure& failure) {
  running_.reset();
  matched_.splice(matched_.end(), waiting_);
  for (KeyedRequest& request : matched_) services_.finish(request, failure);
  matched_.clear();
  waiting_by_key_.clear();
  ready_counts_.clear();
  reported_missing_.clear();
}

}  // namespace plait
