// Takes the questions of `plait status` to other ranks: from a survey's origin through a hub and
// one proxy on each host. Callers hold the event loop's lock.

#include "runtime/status_relay.h"

#include <algorithm>
#include <utility>

namespace plait {
namespace {

using AnswerState = StatusAnswer::State;

// How long the origin waits for a receipt before it tries another hub or other proxies.
constexpr Duration kReceiptTimeout = std::chrono::milliseconds(300);
// Ranks that have announced no answer are silent once a survey has not moved for this long.
constexpr Duration kSurveySilence = std::chrono::seconds(1);
constexpr Duration kLongestSurvey = std::chrono::seconds(10);
constexpr size_t kMaxSurveys = 16;
constexpr size_t kMaxRouteRanks = 3;  // The origin, the hub and the proxy.
// A message that finds no room within these limits is dropped.
constexpr Duration kOutboxLifetime = std::chrono::seconds(5);
constexpr size_t kMaxOutboxBytes = 32 << 20;

}  // namespace

StatusRelay::StatusRelay(Messenger& messenger, Hooks hooks)
    : messenger_(messenger), hooks_(std::move(hooks)) {
  messenger_.mailboxes().attach(kStatusGroup, *this);
}

StatusRelay::~StatusRelay() {
  messenger_.mailboxes().detach(kStatusGroup);
  messenger_.loop().remove(*this);
}

void StatusRelay::stop() {
  stopped_ = true;
  surveys_.clear();
  outbox_.clear();
}

void StatusRelay::ask(const StatusQuestion& question, const std::vector<Rank>& ranks,
                      OnAnswer on_answer) {
  if (stopped_ || surveys_.size() == kMaxSurveys) {
    for (const ProcessId rank : ranks) on_answer({rank, AnswerState::silent});
    return;
  }
  const Time now = messenger_.loop().now();
  const uint64_t number = next_survey_++;
  Survey& survey = surveys_[number] = {.question = question,
                                       .on_answer = std::move(on_answer),
                                       .missing = {ranks.begin(), ranks.end()},
                                       .deadline = now + kLongestSurvey,
                                       .last_progress = now,
                                       .hubs = choose_hubs()};
  settle_departures(survey);
  // For its own host the origin is the proxy, and needs no hub.
  const Roster& roster = messenger_.roster();
  const Rank self = messenger_.rank();
  std::vector<Rank> local(survey.missing.begin(), survey.missing.end());
  std::erase_if(local, [&](ProcessId rank) { return !roster.is_local(rank); });
  send_question(self, Step::to_proxy, {number, {self}}, question, local);
  survey.hosts_heard.insert(roster.topology().own_host());
  attempt(number, survey);
  messenger_.loop().activate(*this);
}

// The ranks of `host` that can be its proxy, in the order in which they are tried.
std::vector<Rank> StatusRelay::proxies_of(int host) const {
  const Roster& roster = messenger_.roster();
  std::vector<Rank> ranks = roster.topology().members(host);
  std::erase_if(ranks, [&](ProcessId rank) { return roster.is_leaving_or_gone(rank); });
  return ranks;
}

// All origins fall back on the same second hub, so that they share its connections.
std::vector<Rank> StatusRelay::choose_hubs() const {
  const Roster& roster = messenger_.roster();
  std::vector<Rank> hubs;
  const auto add = [&](Rank rank) {
    if (!has_rank(hubs, rank) && !roster.is_leaving_or_gone(rank)) hubs.push_back(rank);
  };
  if (last_hub_) add(*last_hub_);
  for (int host = 0, found = 0; host < roster.topology().host_count() && found < 2; ++host) {
    const std::vector<Rank> ranks = proxies_of(host);
    if (ranks.empty()) continue;
    add(ranks.front());
    ++found;
  }
  add(messenger_.rank());
  std::ranges::reverse(hubs);
  return hubs;
}

// Sends the question to the hosts that have not been heard. The first attempt tries one proxy on
// each, and each later one doubles the number tried. Returns false if none is left to try.
bool StatusRelay::attempt(uint64_t number, Survey& survey) {
  const Topology& topology = messenger_.roster().topology();
  std::vector<Rank> ranks;
  std::set<int> hosts;
  for (const Rank rank : survey.missing) {
    if (survey.hosts_heard.contains(topology.host_of(rank))) continue;
    ranks.push_back(rank);
    hosts.insert(topology.host_of(rank));
  }
  const size_t first = survey.proxies_tried;
  const size_t end = std::max<size_t>(2 * first, 1);
  std::vector<Rank> proxies;
  for (const int host : hosts) {
    std::vector<Rank> candidates = proxies_of(host);
    if (const auto last = last_proxy_.find(host); last != last_proxy_.end()) {
      std::ranges::rotate(candidates, std::ranges::find(candidates, last->second));
    }
    for (size_t i = first; i < std::min(end, candidates.size()); ++i) {
      proxies.push_back(candidates[i]);
    }
  }
  if (proxies.empty()) return false;
  survey.hub_heard = false;
  survey.last_attempt = survey.last_progress = messenger_.loop().now();
  send_question(survey.hubs.back(), Step::to_hub, {number, {}}, survey.question, ranks, proxies);
  return true;
}

void StatusRelay::on_reply(uint64_t number, Step step, ProcessId author, std::string json) {
  const auto found = surveys_.find(number);
  if (found == surveys_.end()) return;
  Survey& survey = found->second;
  survey.last_progress = messenger_.loop().now();
  if (step == Step::hub_receipt) {
    if (author != survey.hubs.back() || std::exchange(survey.hub_heard, true)) return;
    last_hub_ = author;
    survey.proxies_tried = std::max<size_t>(2 * survey.proxies_tried, 1);
  } else if (step == Step::proxy_receipt) {
    const int host = messenger_.roster().topology().host_of(author);
    if (survey.hosts_heard.insert(host).second) last_proxy_[host] = author;
  } else if (step == Step::working) {
    if (survey.missing.contains(author)) survey.working.insert(author);
  } else if (step == Step::stopped) {
    settle(survey, {author, AnswerState::stopped});
  } else {
    settle(survey, {author, AnswerState::answered, std::move(json)});
  }
  if (survey.missing.empty()) surveys_.erase(found);
}

void StatusRelay::settle(Survey& survey, const StatusAnswer& answer) {
  survey.working.erase(answer.rank);
  if (survey.missing.erase(answer.rank) != 0) survey.on_answer(answer);
}

void StatusRelay::settle_departures(Survey& survey) const {
  const Roster& roster = messenger_.roster();
  for (const ProcessId rank : std::vector(survey.missing.begin(), survey.missing.end())) {
    if (roster.is_unreachable(rank)) {
      settle(survey, {rank, AnswerState::unreachable});
    } else if (roster.is_leaving_or_gone(rank)) {
      settle(survey, {rank, roster.is_lost(rank) ? AnswerState::dead : AnswerState::left});
    }
  }
}

void StatusRelay::tick(Time now) {
  for (auto& [number, survey] : surveys_) {
    settle_departures(survey);
    if (now < survey.deadline && now - survey.last_attempt >= kReceiptTimeout) {
      if (!survey.hub_heard && survey.hubs.size() > 1) survey.hubs.pop_back();
      if (attempt(number, survey)) continue;
    }
    const bool is_quiet = survey.working.empty() && now - survey.last_progress >= kSurveySilence;
    if (!is_quiet && now < survey.deadline) continue;
    while (!survey.missing.empty()) settle(survey, {*survey.missing.begin(), AnswerState::silent});
  }
  std::erase_if(surveys_, [](const auto& each) { return each.second.missing.empty(); });
}

void StatusRelay::on_message(ProcessId sender, MessageKind kind, Reader& body) {
  Reader::require(kind == MessageKind::status);
  const auto step = body.get<Step>();
  Route route{body.get<uint64_t>(), body.get_list<Rank>()};
  Reader::require(step <= Step::answer && !route.ranks.empty() &&
                  route.ranks.size() <= kMaxRouteRanks);
  messenger_.roster().require_ranks(route.ranks);
  if (step <= Step::to_rank) {
    Reader::require(route.ranks.size() == static_cast<size_t>(step) + 1 &&
                    route.ranks.back() == sender);
    return on_question(step, route, body);
  }
  const auto author = body.get<ProcessId>();
  std::string json = body.get_text();
  messenger_.roster().require_ranks({author});
  Reader::require(route.ranks.back() == messenger_.rank() && json.size() <= kMaxStatusAnswerBytes &&
                  body.rest().empty());
  route.ranks.pop_back();
  if (route.ranks.empty()) return on_reply(route.survey, step, author, std::move(json));
  send_reply(route, step, author, json);
}

void StatusRelay::on_question(Step step, const Route& route, Reader& body) {
  const Roster& roster = messenger_.roster();
  const ProcessId self = messenger_.rank();
  const StatusQuestion question = StatusQuestion::read(body);
  const auto ranks = body.get_list<Rank>();
  const auto proxies = body.get_list<Rank>();
  roster.require_ranks(ranks);
  roster.require_ranks(proxies);
  Reader::require(body.rest().empty() && std::ssize(ranks) <= roster.size() &&
                  std::ssize(proxies) <= roster.size());
  if (stopped_) return;
  if (step == Step::to_hub) {
    send_reply(route, Step::hub_receipt, self);
    const Topology& topology = roster.topology();
    std::map<int, std::vector<Rank>> by_host;
    for (const Rank rank : ranks) by_host[topology.host_of(rank)].push_back(rank);
    for (const Rank proxy : proxies) {
      send_question(proxy, Step::to_proxy, route, question, by_host[topology.host_of(proxy)]);
    }
  } else if (step == Step::to_proxy) {
    Reader::require(std::ranges::all_of(ranks, [&](Rank rank) { return roster.is_local(rank); }));
    send_reply(route, Step::proxy_receipt, self);
    for (const ProcessId rank : ranks) {
      if (hooks_.is_stopped(roster[rank])) {
        send_reply(route, Step::stopped, rank);
      } else {
        send_question(rank, Step::to_rank, route, question, {});
      }
    }
  } else {
    if (question.topic != StatusQuestion::Topic::report) send_reply(route, Step::working, self);
    hooks_.answer(question, [this, route, self](const std::string& json) {
      send_reply(route, Step::answer, self, shorten(json, kMaxStatusAnswerBytes));
    });
  }
}

// Adds this rank to the route.
void StatusRelay::send_question(ProcessId to, Step step, Route route,
                                const StatusQuestion& question, const std::vector<Rank>& ranks,
                                const std::vector<Rank>& proxies) {
  route.ranks.push_back(messenger_.rank());
  Writer message;
  question.write(message.put(step).put(route.survey).put_list(route.ranks));
  message.put_list(ranks).put_list(proxies);
  enqueue(to, std::move(message));
}

// Sends to the route's last rank.
void StatusRelay::send_reply(const Route& route, Step step, ProcessId author,
                             std::string_view json) {
  Writer message;
  message.put(step).put(route.survey).put_list(route.ranks).put(author).put_text(json);
  enqueue(route.ranks.back(), std::move(message));
}

void StatusRelay::enqueue(ProcessId to, Writer message) {
  const size_t size_bytes = message.bytes().size();
  if (stopped_ || outbox_bytes_ + size_bytes > kMaxOutboxBytes) return;
  outbox_[to].push_back({messenger_.loop().now() + kOutboxLifetime, std::move(message)});
  outbox_bytes_ += size_bytes;
  messenger_.loop().activate(*this);
}

bool StatusRelay::poll() {
  if (outbox_.empty()) return false;
  const Time now = messenger_.loop().now();
  bool progressed = false;
  for (auto& [to, queue] : outbox_) {
    for (; !queue.empty(); queue.pop_front()) {
      const Bytes message = queue.front().message.bytes();
      if (now < queue.front().expiry && !messenger_.roster().is_leaving_or_gone(to)) {
        if (to != messenger_.rank() && !messenger_.has_room(to, message.size())) break;
        messenger_.send(to, kStatusGroup, MessageKind::status, Urgency::urgent, message);
      }
      outbox_bytes_ -= message.size();
      progressed = true;
    }
  }
  std::erase_if(outbox_, [](const auto& each) { return each.second.empty(); });
  return progressed;
}

}  // namespace plait
