#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ps/link.h"
#include "ps/loans.h"
#include "ps/route.h"
#include "ps/row_kernels.h"
#include "ps/store.h"

namespace plait::ps {

// A table as one worker knows it.
struct TableState {
  std::string name;
  uint64_t id;
  Spec spec;
  std::atomic<double> lr;
  std::shared_ptr<const Route> last_route;  // A push mostly has the keys of the pull before it.
};

// A Reply that is on its way.
struct Awaited {
  size_t server;
  Buffer buffer;
  Transfer transfer;
};

struct Pull {
  struct Arrival {
    size_t server;
    size_t first_slot;
    size_t count;
    Buffer rows;
    Transfer transfer;
  };

  std::shared_ptr<TableState> table;
  std::shared_ptr<const Route> route;
  uint64_t step;   // When it was asked for,
  uint64_t epoch;  // and likewise.
  std::vector<Arrival> arrivals = {};
  std::vector<Awaited> replies = {};
  bool taken = false;
};

// A worker's side of the protocol. One thread at a time may call it.
class Client {
 public:
  // A worker may be `window` steps ahead of the servers' answers.
  Client(const Link& link, const RowKernels& kernels, Mode mode, uint64_t window);

  size_t servers() const { return link_.servers.size(); }
  Loop& loop() const { return link_.loop(); }
  uint64_t steps() const { return steps_.load(); }
  void set_steps(uint64_t steps) { steps_ = steps; }

  // Runs `body` as the user's `call`, which messages name. If memory runs out in mid-exchange, the
  // servers and this worker are out of step, so the job ends.
  template <typename Body>
  auto as_call(const char* call, Body&& body) {
    call_ = call;
    exchanging_ = false;
    try {
      return body(*this);
    } catch (const std::bad_alloc&) {
      if (exchanging_) link_.give_up();
      throw;
    }
  }

  std::shared_ptr<TableState> declare(const std::string& name, const Spec& spec);
  Pull begin_pull(const std::shared_ptr<TableState>& table, std::span<const Key> keys, bool create);
  Buffer finish_pull(Pull& pull);
  void push(TableState& table, std::span<const Key> keys, const float* gradients);
  // The keys must be distinct.
  void assign(TableState& table, std::span<const Key> keys, const float* weights);
  void set_lr(TableState& table, double lr);
  void step();
  void close();

  // These wait for all answers, and then throw the first failure.
  Answer ask(size_t server, const Request& request, Bytes arguments = {});
  std::vector<Answer> ask_all(const Request& request, Bytes arguments = {});
  uint64_t ask_sum(const Request& request, Bytes arguments = {});

  // Waits until all open workers have come with an equal `call`. The first of them runs `lead`;
  // all return its value or throw its error.
  uint64_t meet(const std::string& call, const std::function<uint64_t()>& lead);
  // Rows have changed otherwise than by a step, so prefetches must start again.
  void outdate_prefetches() { ++epoch_; }

 private:
  // How long an answer may take.
  enum class Limit : uint8_t {
    usual,
    after_servers,  // It needs other workers. A server knows which is late, so it gives up first.
    none,
  };
  struct Sent {
    size_t server;
    size_t size_bytes;
    Transfer transfer;
  };
  struct Question {
    size_t server;
    Request request;
    Bytes arguments;
  };

  std::shared_ptr<const Route> route(TableState& table, std::span<const Key> keys) const;
  std::vector<Cargo> pack(const TableState& table, const Route& route, const float* values);
  void send_pieces(Command command, const TableState& table, const Route& route,
                   const std::vector<Cargo>& cargoes);
  Buffer collect(Pull& pull);
  void refresh(const Pull& pull, float* rows);

  void send(size_t server, const Buffer& buffer, Tag tag);
  void tell(size_t server, Request request, Bytes arguments = {});
  Awaited expect_reply(size_t server, Tag tag = kReplyTag);
  std::vector<Answer> ask_each(const std::vector<Question>& questions);
  std::vector<Answer> await_answers(const std::vector<Awaited>& replies,
                                    Limit limit = Limit::usual);
  void await(const Transfer& transfer, size_t server, Limit limit = Limit::usual);
  void make_room(size_t size_bytes);

  const Link& link_;
  const RowKernels& kernels_;
  const Mode mode_;
  const uint64_t window_;
  const Buffers buffers_;
  Lender lender_;
  std::deque<Sent> sent_;  // That the servers may not have taken yet.
  size_t sent_bytes_ = 0;
  std::deque<std::vector<Awaited>> open_steps_;
  std::atomic<uint64_t> steps_{0};
  uint64_t epoch_ = 0;
  const char* call_ = "";
  bool exchanging_ = false;  // That call has begun to talk to the servers.
};

}  // namespace plait::ps
