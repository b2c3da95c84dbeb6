#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "ps/client/client.h"
#include "ps/net/node.h"
#include "ps/server/server.h"
#include "simulator/tables_disk.h"
#include "simulator/tables_script.h"

namespace plait::sim::tables {

// How often each kind of event has happened, by its name.
using Counts = std::map<std::string_view, uint64_t>;

class Member;

// What faults are timed by.
enum class Moment : uint8_t { call, checkpoint, disk_call, growth, fill, fault };

// The run as its members see it.
class Environment {
 public:
  explicit Environment(uint64_t seed)
      : script(seed), job(script.job), disk(seed), random(hash_mix(seed, 2)) {}
  virtual ~Environment() = default;

  virtual void on_moment(Moment moment, Member& member) = 0;
  // After each of a member's turns.
  virtual void on_turn(Member& member) = 0;
  // The job has failed there.
  virtual void on_failure(Member& member, const Failure& failure) = 0;
  // Whether a lost server is about to be replaced, or a replacement to be filled.
  virtual bool awaits_replacement() = 0;

  Script script;
  Job job;
  Disk disk;
  Random random;
  std::optional<size_t> acknowledged_save;  // Its round.
  std::vector<std::string> problems;
  Counts counts;
};

// What a member is told when the job starts or grows.
struct Generation {
  uint32_t number;
  std::shared_ptr<const ps::ShardMap> map;
  std::vector<ps::NodeId> nodes;  // By rank.
};

// One process of the job: its Node, Client and Server. It drives them as BlockingClient and
// BlockingServer do, but has no timeout, so that a wait that never ends shows as a hang.
class Member final : private ps::SharedMemory {
 public:
  enum class State : uint8_t { waiting, running, done, failed };

  Member(Environment& environment, SimRank& rank, ps::NodeId node);
  ~Member() override;

  // The member enters `generation` when it next runs. Its first generation starts it.
  void tell(const Generation& generation);
  // Ends a newcomer that has not started.
  void dismiss();
  // Its server leaves, as after a lack of memory.
  void give_up();

  SimRank& rank() const { return rank_; }
  ps::NodeId id() const { return id_; }
  State state() const { return state_; }
  bool is_alive() const { return !rank_.process().ended() && state_ <= State::running; }
  bool is_in(const Generation& generation) const { return generation_ == generation.number; }
  // These are null until it has started, or if it lacks the role.
  ps::Node* node() { return node_ ? &*node_ : nullptr; }
  ps::Server* server() { return server_ ? &*server_ : nullptr; }
  ps::StateMachine* replica(size_t partition) {
    return server_ ? server_->state_of(partition) : nullptr;
  }

  bool has_given_up(ps::NodeId node) const { return given_up_.contains(node); }

  bool is_computing = false;     // Its worker is between two calls, and reads no message.
  bool has_fatal_fault = false;  // It has crashed, or is about to.
  bool was_frozen = false;       // For long enough to be left out; or it has given up.

 private:
  // Passes a role's calls on, traces its messages, and counts the kinds that show what has run.
  class TracedNetwork final : public ps::Network {
   public:
    TracedNetwork(Member& member, ps::Network& network) : member_(member), network_(network) {}

    ps::NodeId self() const override { return network_.self(); }
    std::optional<ps::Event> receive() override;
    void send(ps::NodeId to, const ps::Header& header, const Buffer& body) override;
    void send_now(ps::NodeId to, const ps::Header& header, Bytes body) override;
    bool has_room(ps::NodeId to) const override;
    void release(const ps::Message& message) override { network_.release(message); }
    void forget(const ps::Loss& loss) override;
    Failure blame(ps::NodeId node, std::string_view what) const override {
      return network_.blame(node, what);
    }
    void fail(const Failure& failure) override { network_.fail(failure); }
    void fail_here(const Failure& failure) override { network_.fail_here(failure); }

   private:
    Member& member_;
    ps::Network& network_;
    std::map<uint32_t, uint64_t> passed_on_;  // The latest entry, by partition.
  };

  std::shared_ptr<void> allocate(size_t size_bytes) override;
  SharedBuffer locate(Bytes memory) override;
  std::optional<Buffer> map(ps::NodeId owner, const SharedBuffer& shared,
                            size_t size_bytes) override;

  SimRank::Program wait_for_end();
  void take_turn();
  void enter(const Generation& generation);
  bool run_worker();
  void end(State state);

  Environment& environment_;
  SimRank& rank_;
  const ps::NodeId id_;
  Mount files_;
  State state_ = State::waiting;
  bool gives_up_ = false;
  std::optional<Generation> told_;
  std::optional<uint32_t> generation_;
  std::optional<ps::Node> node_;
  std::optional<ps::Link::WakeOnMessage> wake_on_message_;
  std::optional<TracedNetwork> server_network_;
  std::optional<TracedNetwork> worker_network_;
  std::optional<ps::Server> server_;
  std::optional<ps::Client> client_;
  std::optional<ps::Task> program_;
  Time next_probe_ = kNever;
  std::set<ps::NodeId> given_up_;  // Lost without proof of their end.
};

// A worker's part of the script, in tables_worker.cc.
ps::Task run_script(Environment& environment, Member& member, ps::Client& client, Mount& files,
                    size_t worker);

}  // namespace plait::sim::tables
