#pragma once

#include <atomic>
#include <map>
#include <vector>

#include "base/loop.h"
#include "cluster/topology.h"

namespace plait {

// A message that gossip brings to every rank.
struct Notice {
  ProcessId author;
  Envelope envelope;
  // One bit for each rank to which the author has also sent the message directly.
  std::vector<uint8_t> sent_directly;
  Bytes body;  // Valid only during Delegate::on_notice().

  bool was_sent_to(ProcessId rank) const;
};

// Floods notices to every rank of a job with several hosts, over a few connections for each host.
// Callers hold the event loop's lock, which guards it; only handed_over() needs no lock.
//
// Every rank passes each new notice on to its partners, which it chooses among the ranks that
// exclude() has not named. Every rank takes the first and the last rank of its host. A host's first
// rank also takes the job's first, which makes a star, and its last rank takes the last of the two
// adjacent hosts, which makes a ring. The star and the ring each reach every rank, so one stopped
// rank delays nothing. New partners send each other their whole log, so nothing is lost with a rank
// that dies. Each author's notices arrive in order.
class Gossip final : private Loop::Pollable {
 public:
  class Delegate {
   public:
    virtual ~Delegate() = default;
    virtual void send_gossip(ProcessId to, MessageKind kind, Bytes body) = 0;
    // Once for each notice of another rank. If it throws Error, the notice is not passed on.
    virtual void on_notice(const Notice& notice) = 0;
  };

  // Borrows `loop`, `topology` and `delegate`. It builds only the star until on_world_formed(),
  // since the ranks of the ring may not have the list of all ranks before that.
  Gossip(Loop& loop, const Topology& topology, ProcessId rank, int world_size, Delegate& delegate);
  ~Gossip() override { loop_.remove(*this); }
  void on_world_formed();

  // Copies the message into a notice. A goodbye (this rank will exit) ends this rank's notices:
  // later ones of other kinds are dropped.
  void publish(Envelope envelope, Bytes body, const std::vector<uint8_t>& sent_directly);
  // `rank` is leaving or gone, and can pass nothing on.
  void exclude(ProcessId rank);
  // For `gossip`, `gossip_hello` and `gossip_ack`.
  void on_message(ProcessId sender, MessageKind kind, Reader& body);

  // Whether this rank has published its goodbye.
  bool leaving() const { return leaving_; }
  // Whether, after the goodbye, a rank that stays has acknowledged this rank's log, or no rank
  // stays.
  bool handed_over() const { return handed_over_; }

 private:
  struct LogEntry {
    ProcessId source;  // The partner that brought it, or this rank.
    Time expiry;
    std::vector<std::byte> bytes;  // The notice as it is on the wire.
  };
  struct Partner {
    size_t next_entry = 0;  // The first log entry that the partner has not been sent.
    bool greeted = false;   // A `gossip_hello` has passed, so it has this rank as a partner too.
  };

  bool poll() override;
  Topics topics() const override { return poll_due_ ? kLocalTopic : 0; }

  void schedule_poll();
  void append(ProcessId source, MessageKind kind, Bytes bytes);
  void read_notice(ProcessId sender, Reader& body);
  std::vector<Rank> candidates_from(int host, int step) const;
  void choose_partners();
  void send_log(ProcessId to, Partner& partner);
  void drop_expired_entries();

  Loop& loop_;
  const Topology& topology_;
  const ProcessId rank_;
  Delegate& delegate_;
  bool world_formed_ = false;
  bool poll_due_ = false;
  bool leaving_ = false;
  std::atomic<bool> handed_over_{false};

  std::vector<bool> excluded_;         // By rank.
  std::vector<uint64_t> last_number_;  // Of the latest notice, by author.
  std::vector<LogEntry> log_;
  size_t log_limit_ = 64;  // The size at which expired entries are next dropped.
  std::map<ProcessId, Partner> partners_;
};

}  // namespace plait
