#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/blocking_wait.h"
#include "ps/gradient_sum.h"
#include "ps/link.h"
#include "ps/store.h"

namespace plait::ps {

// Takes workers' requests to the Store, and keeps their steps in order. One thread runs it.
//
// It gives each worker a turn of one piece, and waits for none. A worker's next request is
// received only once the last is done, so a slow server holds workers back instead of growing.
class Server {
 public:
  // What the program's own thread does while the server runs.
  enum class Caller : uint8_t {
    serves,   // It is in run().
    works,    // The server has a thread of its own.
    closes,   // It waits for that thread to end.
    is_gone,  // That thread must end at once.
  };

  // In sync mode `staleness` is 0; in async mode there is none.
  Server(const Link& link, const Workshop& workshop, Mode mode, std::optional<uint64_t> staleness);

  // From any thread.
  void set_caller(Caller caller) { caller_ = caller; }

  // Returns true at the end of a barrier if `until_barrier`, and false once all workers have
  // closed. If it throws, the job has failed.
  bool run(bool until_barrier);

 private:
  enum class Phase : uint8_t {
    awaiting_request,
    awaiting_arguments,
    pulling,
    pushing,
    pushing_lent,
    closing,
    closed
  };

  struct Arrival {
    Buffer buffer;
    Transfer transfer;
  };
  struct Session {
    Rank peer = 0;
    Phase phase = Phase::awaiting_request;
    std::deque<Arrival> incoming;
    std::deque<Transfer> outgoing;

    // The current request.
    Request request{};
    Buffer arguments;
    std::optional<Buffer> lent;  // The worker's memory that holds its pieces.
    Shard* shard = nullptr;
    Cut cut;
    size_t pieces_done = 0;
    size_t refused = 0;
    Update update;

    uint64_t steps = 0;
    uint64_t answered_steps = 0;
    std::map<uint64_t, GradientSum> gradients;  // Of the open step in sync mode, by table,
    std::map<uint64_t, double> rates;           // and likewise.
    std::optional<std::string> call;            // That it meets the others for.
    std::optional<Failure> unreported;          // Of a request that has no reply.
  };

  void serve(bool until_barrier);
  bool can_advance(const Session& session) const;
  void advance(Session& session);
  void on_request(Session& session);
  void on_arguments(Session& session);
  void begin_pull(Session& session);
  void send_rows(Session& session);
  void begin_push(Session& session);
  void on_piece(Session& session, Buffer memory);
  void end_request(Session& session);
  void end_session(Session& session);
  void expect(Session& session, size_t size_bytes, Tag tag);
  void reply(Session& session, const Reply& reply, Tag tag = kReplyTag);

  // What spans workers, in agreement.cc.
  void settle();
  bool may_refuse_rows() const;
  void apply_step();
  void catch_up(size_t max_bytes);
  void catch_up_fully();
  void answer_steps(Session& session, uint64_t up_to);
  void settle_meeting();
  void part(const Reply& outcome);
  bool blocked_in_step(const Session& session) const;

  // Its entries in the registry of pending operations, in waits.cc.
  void check_waits();
  bool watch_waiting_workers();
  void watch_silence();
  std::vector<Rank> awaited_by(const Session& waiter) const;
  void end_wait(const Session& session);
  void end_waits();

  const Link& link_;
  const Workshop workshop_;
  const Mode mode_;
  const std::optional<uint64_t> staleness_;
  const Buffers buffers_;
  Store store_;
  std::vector<Session> sessions_;  // By worker.
  std::vector<Shard*> behind_;     // Those that have yet to apply all of the last step.
  uint64_t newest_step_ = 0;       // The most steps that the store's clock has counted.
  Session* leader_ = nullptr;      // Of the meeting that is under way.
  bool barrier_ended_ = false;

  std::atomic<Caller> caller_{Caller::serves};
  // Workers that wait for others go on together, so the wait of one stands for all.
  const Session* watched_ = nullptr;
  std::optional<BlockingWait> workers_wait_;
  std::optional<BlockingWait> silence_;  // While no worker asks or waits for anything.
};

}  // namespace plait::ps
