#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cluster/grapevine.h"
#include "transport/transport.h"

namespace plait {

class Messenger;
struct Departure;

// A messenger's part in a job with several sites, where most pairs of ranks never connect. It tells
// all of the departures that this rank sees, and decides when hearsay counts.
//
// No notice overtakes what its subject sent directly. Ranks that the author is in contact with get
// a copy on that connection and ignore the notice, and a rank that is connected to one that has
// died waits for the connection's end.
//
// Only an orderly end of a connection proves a death. A firewall can cause a reset or a refusal, so
// those make a rank unreachable, unless a notice of its death comes in time. So that there is such
// a notice when a whole site is killed, each rank keeps a TCP connection to a witness on another.
//
// A host that has stopped receiving finds the others unreachable, and must not make them believe
// it. So once a site has found any rank unreachable, its ranks hold their messages to each other
// site's rank until that one has answered a ping. A site that others have found unreachable does
// the same, and says so in the ping, which its later messages therefore cannot overtake.
class Outpost final : private Grapevine::Host, private Loop::Client {
 public:
  explicit Outpost(Messenger& messenger);
  ~Outpost() override;

  void on_world_formed();
  // See Messenger::may_go().
  bool may_go() const { return grapevine_.handed_over() && !holding_; }

  // Before anything is sent to that rank. False if it has to be given to hold().
  bool reach(Rank rank) {
    if (!contacts_[rank].reached) connect(rank);
    return !contacts_[rank].muted && (contacts_[rank].answered == verdicts_ || ping(rank));
  }
  void hold(Rank rank, Pieces message);
  // For each message from that rank. False if it is to be dropped.
  bool hear(Rank rank) {
    contacts_[rank].heard = true;
    return !contacts_[rank].shunned;
  }
  // For pings and the grapevine's messages.
  void on_message(Rank sender, MessageKind kind, Reader& body);
  // See Messenger::tell().
  void tell(std::span<const Rank> ranks, Envelope envelope, Urgency urgency, Bytes body);
  void publish(Envelope envelope, Bytes body) {
    if (!leaving_) grapevine_.publish(envelope, {}, body);
  }
  void on_lost(Rank rank, Loss loss, const std::string& detail);
  // TCP has proven that a rank on a fabric has ended. Its last messages may still be on their way.
  void on_process_ended(Rank rank);
  // See Messenger::end_with_reset().
  void end_with_reset(Rank rank, bool on);

 private:
  // What has become of a rank. The values travel between ranks.
  enum class Fate : uint8_t { died, unreachable, site_unreachable };
  struct Contact {
    bool reached = false;  // A connection was asked for, so the transport will tell of its end.
    bool heard = false;    // It has written to this rank, and will say goodbye the same way.
    bool lost = false;     // The transport has told.
    bool dead = false;     // A notice says so.
    bool shunned = false;  // It counts as unreachable, though its messages may still arrive.
    // It was gone before the first message to it. It gets none, so that it cannot get a goodbye
    // without what came before.
    bool muted = false;
    bool ended = false;   // See on_process_ended().
    uint32_t resets = 0;  // The calls of end_with_reset() that have not been undone.
    // The values of verdicts_ in the last ping to it, and in the last that it has answered.
    uint32_t pinged = 0;
    uint32_t answered = 0;
  };
  // Its connection is gone, and a notice that says why should be on its way.
  struct Suspect {
    Time deadline;
    Fate fate;
    std::string detail;
  };

  void send_news(Rank to, MessageKind kind, Bytes body) override;
  void on_notice(const Notice& notice) override;
  bool poll() override { return false; }
  void tick(Time now) override;
  Topics topics() const override {
    return suspects_.empty() && !needs_witness_ ? 0 : kMessageTopic;
  }

  bool is_near(Rank rank) const;
  bool has_dead_neighbour(Rank rank) const;
  void connect(Rank rank);
  void choose_witness();
  void check_witness();
  // Returns true if that rank needs no ping.
  bool ping(Rank rank);
  void on_ping(Rank sender, Reader& body);
  void on_pong(Rank rank, uint32_t verdicts);
  void ping_contacts();
  void note_holding();
  void on_goodbye(const Notice& notice);
  void on_report(Rank author, Reader& body);
  void on_verdict(Rank author, Rank rank, Fate fate, const std::string& detail);
  void report(Rank rank, Fate fate, const std::string& detail = {});
  void accept(Rank rank, Fate fate, const std::string& detail);
  void depart(Rank rank, const Departure& departure);
  void shun_site(Rank rank, const std::string& detail);

  Messenger& messenger_;
  Grapevine grapevine_;
  std::vector<Contact> contacts_;  // By rank.
  std::map<Rank, Suspect> suspects_;
  bool leaving_ = false;
  std::optional<Rank> witness_;
  bool needs_witness_ = false;

  uint32_t verdicts_ = 0;       // How often this site has found ranks of others unreachable.
  std::vector<Rank> accusers_;  // One of each site that has found this site unreachable.
  std::map<Rank, std::vector<std::vector<std::byte>>> held_;
  std::atomic<bool> holding_{false};  // Whether any is held for a rank that has not departed.
};

}  // namespace plait
