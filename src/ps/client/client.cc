// A worker's steps, joint operations and plain requests; pulls and pushes are in client_rows.cc.
// The Client belongs to one thread at a time, so there is no lock. protocol.h explains the
// commands, joint operations and their leader.
//
// An argument of a coroutine that is awaited is never a braced temporary with a destructor, which
// GCC 12 destroys twice.

#include "ps/client/client.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/scope_exit.h"
#include "base/text.h"

namespace plait::ps {
namespace {

constexpr size_t kMaxPooledBytes = 256 << 20;

}  // namespace

Client::Client(Network& network, SharedMemory& memory, std::shared_ptr<const ShardMap> map,
               const RowKernels& kernels, Trace* trace, const ClientTuning& tuning)
    : kernels_(kernels),
      trace_(trace),
      tuning_(tuning),
      buffers_(kMaxPooledBytes),
      requests_(network, memory, std::move(map), buffers_, tuning) {}

std::shared_ptr<Exchange> Client::submit(size_t partition, const Request& request,
                                         const Buffer& body) {
  const Header header{
      .partition = static_cast<uint32_t>(partition), .joint = joint_, .request = request};
  auto exchange = std::make_shared<Exchange>(Exchange{header, {body}});
  requests_.submit(exchange);
  return exchange;
}

Coroutine<std::vector<Reply>> Client::await_replies(Exchanges all, Timeout timeout) {
  std::vector<Reply> replies;
  replies.reserve(all.size());
  for (const std::shared_ptr<Exchange>& each : all) {
    Exchange* const exchange = each.get();
    const auto answered = [exchange] { return exchange->answered; };
    if (!answered()) co_await wait(exchange->header.partition, timeout, answered);
    replies.push_back(std::move(exchange->reply));
  }
  for (const Reply& reply : replies) {
    if (reply.failure) reply.failure->raise();
  }
  co_return replies;
}

// Waits until `size_bytes` more may be sent. This cannot deadlock with a step, since a server
// answers a flush without waiting for anything from another worker.
Task Client::make_room(size_t size_bytes) {
  if (requests_.has_room(size_bytes)) co_return {};
  Exchanges flushes;
  for (size_t partition = 0; partition < partitions(); ++partition) {
    if (requests_.has_uncovered(partition)) flushes.push_back(submit(partition, {Command::flush}));
  }
  co_await await_replies(std::move(flushes));
  co_return {};
}

Task Client::tell_all(Request request) {
  co_await make_room(/*size_bytes=*/0);
  for (size_t partition = 0; partition < partitions(); ++partition) submit(partition, request);
  co_return {};
}

Coroutine<Reply> Client::request_one(size_t partition, Request request, Bytes arguments) {
  Exchanges sent;
  sent.push_back(submit(partition, request, buffers_.copy(arguments)));
  // Partition 0 applies the timeout to the leader, so it must see the leader's progress.
  if (joint_ != 0 && partition != 0) sent.push_back(submit(/*partition=*/0, {Command::flush}));
  std::vector<Reply> replies = co_await await_replies(std::move(sent));
  co_return std::move(replies.front());
}

Coroutine<std::vector<Reply>> Client::request_all(Request request, Bytes arguments) {
  const Buffer body = buffers_.copy(arguments);
  Exchanges sent;
  sent.reserve(partitions());
  for (size_t i = 0; i < partitions(); ++i) sent.push_back(submit(i, request, body));
  co_return co_await await_replies(std::move(sent));
}

Coroutine<uint64_t> Client::request_sum(Request request, Bytes arguments) {
  const std::vector<Reply> replies = co_await request_all(request, arguments);
  uint64_t sum = 0;
  for (const Reply& reply : replies) sum += reply.value;
  co_return sum;
}

Coroutine<std::shared_ptr<TableState>> Client::declare(std::string name, TableSpec spec) {
  const Request request{.command = Command::declare, .table = hash_text(name)};
  Writer arguments;
  arguments.put_text(name).put(spec);
  // Ask the first partition alone, so that of two conflicting declarations all keep the same one.
  co_await request_one(/*partition=*/0, request, arguments.bytes());
  if (partitions() > 1) co_await request_all(request, arguments.bytes());
  co_return std::make_shared<TableState>(name, request.table, spec, spec.lr);
}

Task Client::set_lr(TableState& table, double lr) {
  table.spec.check_lr(table.name, lr);
  const auto bits = std::bit_cast<uint64_t>(lr);
  co_await tell_all({.command = Command::set_lr, .table = table.id, .value = bits});
  table.lr = lr;
  co_return {};
}

Task Client::step() {
  const TraceSpan span(trace_, "ps", "step");
  Exchanges& sent = open_steps_.emplace_back();
  for (size_t i = 0; i < partitions(); ++i) sent.push_back(submit(i, {Command::step}));
  ++steps_;
  // Wait until few enough steps are unacknowledged, and also take the replies that have come.
  const size_t window = requests_.peers().policy().window;
  while (!open_steps_.empty() && (open_steps_.size() > window ||
                                  std::ranges::all_of(open_steps_.front(), &Exchange::answered))) {
    Exchanges oldest = std::move(open_steps_.front());
    open_steps_.pop_front();
    co_await await_replies(std::move(oldest), Timeout::after_servers);
  }
  co_return {};
}

// The goodbye comes after the last reply: it lets the servers end, and a failover may need them.
// Partition 0 closes last: it may then start a joint operation, which must find this worker's
// requests done on all partitions.
Task Client::close() {
  const auto answer = [this](const Exchange& each) {
    return wait(each.header.partition, Timeout::usual, [&each] { return each.answered; });
  };
  Exchanges sent;
  for (const Exchanges& step : std::exchange(open_steps_, {})) {
    sent.insert(sent.end(), step.begin(), step.end());
  }
  for (size_t i = 1; i < partitions(); ++i) sent.push_back(submit(i, {Command::close}));
  for (size_t i = sent.size() + 1 - partitions(); i < sent.size(); ++i) co_await answer(*sent[i]);
  sent.push_back(submit(/*partition=*/0, {Command::close}));
  for (const std::shared_ptr<Exchange>& each : sent) co_await answer(*each);
  requests_.say_goodbye();
  co_await await_replies(std::move(sent));  // Throws the failure of an earlier push.
  co_return {};
}

// Partition 0 comes last, since it releases the other workers.
Task Client::end_joint_operation(Reply outcome, bool is_barrier) {
  const Request request{.command = Command::end_joint, .value = is_barrier ? 1U : 0U};
  Exchanges sent;
  for (size_t i = 1; i < partitions(); ++i) sent.push_back(submit(i, request));
  co_await await_replies(std::move(sent));
  Writer body;
  outcome.write(body);
  co_await request_one(/*partition=*/0, request, body.bytes());
  co_return {};
}

Coroutine<Reply> Client::run_jointly(std::string description, Lead lead) {
  // The leader must find this worker's earlier requests done on all partitions.
  if (partitions() > 1) co_await request_all({Command::flush});
  const std::shared_ptr<Exchange> begin =
      submit(/*partition=*/0, {Command::begin_joint},
             buffers_.copy(std::as_bytes(std::span(description))));
  const auto answered = [exchange = begin.get()] { return exchange->answered; };
  const auto started = [exchange = begin.get()] { return exchange->answered || exchange->started; };
  co_await wait(/*partition=*/0, Timeout::after_servers, started);
  // No timeout here: the leader times out a silent server, and the servers a silent leader.
  co_await wait(/*partition=*/0, Timeout::none, answered);
  if (begin->reply.failure) begin->reply.failure->raise();
  if (!begin->reply.leads) co_return std::move(begin->reply);

  joint_ = begin->reply.value;
  const ScopeExit ends_leading([this] { joint_ = 0; });
  Reply outcome;
  std::exception_ptr error;
  // A dead worker's last requests must not arrive in the middle of the operation.
  const std::vector<uint32_t> left_out = Reader(begin->reply.body).get_list<uint32_t>();
  for (const uint32_t worker : left_out) {
    co_await tell_all({.command = Command::leave, .value = worker});
  }
  try {
    if (lead) outcome = co_await lead();
  } catch (const std::bad_alloc&) {
    throw;  // The caller fails the job.
  } catch (const std::exception& caught) {
    outcome.failure = Failure::from(caught);
    error = std::current_exception();
  } catch (...) {
    outcome.failure = {Failure::Kind::cancelled, description + " was interrupted on its leader"};
    error = std::current_exception();
    if (!error) throw;  // pthread_exit() unwinds.
  }
  co_await end_joint_operation(outcome, description == kBarrierOperation);
  if (error) std::rethrow_exception(error);
  co_return outcome;
}

Coroutine<Reply> Client::repeat_after_failover(Lead lead) {
  while (true) {
    const uint64_t before = requests_.failovers();
    try {
      co_return co_await lead();
    } catch (const Error&) {
      if (requests_.failovers() == before) throw;
    }
  }
}

}  // namespace plait::ps
