#pragma once

#include <deque>
#include <functional>
#include <map>
#include <set>
#include <vector>

#include "cluster/messenger.h"
#include "runtime/status_question.h"

namespace plait {

// Takes the questions of `plait status` to other ranks, and brings their answers back. Callers hold
// the event loop's lock, which guards it.
//
// One question to a set of ranks is a survey. It goes from its origin to a hub, from there to one
// proxy on each host, and from there to the ranks. Replies retrace that route. The hub is rank 0
// and the proxies are the hosts' gateways, which are connected to it already. Each sends a receipt,
// and without one the origin tries others. Only the origin keeps any state of a survey.
class StatusRelay final : private GroupMailbox, private Loop::Pollable {
 public:
  struct Hooks {
    // As StatusResponder::answer().
    std::function<void(const StatusQuestion&, StatusReply)> answer;
    // Whether that process of this host is stopped by a signal or a debugger.
    std::function<bool(const Process&)> is_stopped;
  };
  // Must not call the relay.
  using OnAnswer = std::function<void(const StatusAnswer&)>;

  // Borrows `messenger`, whose world has formed.
  StatusRelay(Messenger& messenger, Hooks hooks);
  ~StatusRelay() override;

  // Calls `on_answer` once for each of `ranks`, within ten seconds, unless stop() comes first.
  void ask(const StatusQuestion& question, const std::vector<Rank>& ranks, OnAnswer on_answer);
  // Sends nothing from now on. Call it before this rank says goodbye, since a peer takes the end of
  // a connection that was opened later for a death.
  void stop();

 private:
  // The first byte of a message. A question's value is the number of hops that it has behind it.
  enum class Step : uint8_t {
    to_hub,
    to_proxy,
    to_rank,
    hub_receipt,
    proxy_receipt,
    working,  // The answer will take some time.
    stopped,
    answer,
  };
  // The survey's number at its origin, and the ranks that its question has passed, origin first.
  struct Route {
    uint64_t survey;
    std::vector<Rank> ranks;
  };
  struct Survey {
    StatusQuestion question;
    OnAnswer on_answer;
    std::set<Rank> missing;
    Time deadline;
    Time last_progress;
    Time last_attempt = {};
    std::set<Rank> working = {};     // Those of `missing` that have announced an answer.
    std::set<int> hosts_heard = {};  // Their proxy has the question.
    std::vector<Rank> hubs = {};     // Those that are left to try. The last is in use.
    bool hub_heard = false;
    size_t proxies_tried = 0;  // On each host.
  };
  struct Queued {
    Time expiry;
    Writer message;
  };

  void on_message(ProcessId sender, MessageKind kind, Reader& body) override;
  bool poll() override;
  void tick(Time now) override;
  Topics topics() const override { return surveys_.empty() && outbox_.empty() ? 0 : kMessageTopic; }

  // At the origin.
  std::vector<Rank> proxies_of(int host) const;
  std::vector<Rank> choose_hubs() const;
  bool attempt(uint64_t number, Survey& survey);
  void on_reply(uint64_t number, Step step, ProcessId author, std::string json);
  void settle_departures(Survey& survey) const;
  static void settle(Survey& survey, const StatusAnswer& answer);

  // On the way.
  void on_question(Step step, const Route& route, Reader& body);
  void send_question(ProcessId to, Step step, Route route, const StatusQuestion& question,
                     const std::vector<Rank>& ranks, const std::vector<Rank>& proxies = {});
  void send_reply(const Route& route, Step step, ProcessId author, std::string_view json = {});
  void enqueue(ProcessId to, Writer message);

  Messenger& messenger_;
  const Hooks hooks_;
  bool stopped_ = false;
  uint64_t next_survey_ = 0;
  std::map<uint64_t, Survey> surveys_;
  // Who has sent the latest receipts, and so is tried first.
  std::optional<Rank> last_hub_;
  std::map<int, Rank> last_proxy_;  // By host.
  // Messages wait here for room, so that a rank that reads nothing fills no transport's queue.
  std::map<ProcessId, std::deque<Queued>> outbox_;
  size_t outbox_bytes_ = 0;
};

}  // namespace plait
