// A worker's requests to the parameter servers, with back-pressure and timeouts; pulls and pushes
// are in client_rows.cc. All of it runs on the user's thread and blocks that thread while it waits
// for a server. Callers hold the job's call lock (in JobCore), which guards the Client. protocol.h
// explains the commands, joint operations and their leader.

#include "ps/client/client.h"

#include <bit>
#include <utility>

#include "base/text.h"

namespace plait::ps {
namespace {

// Back-pressure: the limits on what a worker has sent and the servers have not yet received.
constexpr size_t kMaxSentBytes = 64 << 20;
constexpr size_t kMaxSentMessages = 1024;

// What Limit::after_servers adds to the job's timeout.
constexpr Seconds kGrace{2};

}  // namespace

// Blocks until a transfer with `server` has ended. Throws if it fails or times out.
void Client::await(const Transfer& transfer, size_t server, Limit limit) {
  exchanging_ = true;
  if (transfer.succeeded()) return;
  const Group& group = channel_.group();
  Seconds timeout = limit == Limit::none ? Seconds::max() : group.timeout();
  if (limit == Limit::after_servers && channel_.workers.size() > 1) timeout += kGrace;
  const auto report = [&] {
    WaitReport wait{.subject = "parameter server", .call = call_, .warns = limit != Limit::none};
    if (const MemberIndex member = channel_.servers[server]; member == group.rank()) {
      wait.detail = " for its own server";  // That server reports whom it waits for.
    } else {
      wait.missing = {group.members()[member]};
      wait.role = str_format("server {}", server);
    }
    return wait;
  };
  channel_.await(timeout, [&] { return transfer.ended(); }, std::ref(report));
  if (!transfer.succeeded()) channel_.throw_if_failed();
}

// Forgets the sends that have ended, and blocks until `size_bytes` more may be sent or no send is
// left. This cannot deadlock with a step, since a server receives every message without waiting for
// anything else from any worker.
void Client::make_room(size_t size_bytes) {
  while (!sent_.empty()) {
    const Sent& oldest = sent_.front();
    const bool full = sent_bytes_ + shared_batches_.lent_bytes() + size_bytes > kMaxSentBytes ||
                      sent_.size() >= kMaxSentMessages;
    if (!full && !oldest.transfer.succeeded()) return;
    await(oldest.transfer, oldest.server);
    sent_bytes_ -= oldest.size_bytes;
    sent_.pop_front();
  }
}

void Client::send(size_t server, const Buffer& buffer, Tag tag) {
  exchanging_ = true;
  sent_.push_back(
      {server, buffer.size_bytes(), channel_.send(buffer, channel_.servers[server], tag)});
  sent_bytes_ += buffer.size_bytes();
}

void Client::send_request(size_t server, Request request, Bytes arguments) {
  request.argument_bytes = arguments.size();
  send(server, buffers_.copy(bytes_of(request)), kRequestTag);
  if (!arguments.empty()) send(server, buffers_.copy(arguments), kArgumentTag);
}

PendingReply Client::expect_reply(size_t server, Tag tag) {
  exchanging_ = true;
  const Buffer buffer = buffers_.take(sizeof(ReplyHeader));
  return {server, buffer, channel_.recv(buffer, channel_.servers[server], tag)};
}

PendingReply Client::begin_request(size_t server, const Request& request, Bytes arguments) {
  PendingReply pending =
      expect_reply(server, request.command == Command::step ? kStepTag : kReplyTag);
  send_request(server, request, arguments);
  return pending;
}

// Receives all replies before it throws a failure, so that none is left for a later request.
std::vector<Reply> Client::await_replies(const std::vector<PendingReply>& all, Limit limit) {
  std::vector<Reply> replies;
  replies.reserve(all.size());
  for (const PendingReply& pending : all) {
    await(pending.transfer, pending.server, limit);
    const ReplyHeader& header = *pending.buffer.as<ReplyHeader>();
    Reply& reply = replies.emplace_back(Reply{header.value, {}, header.failure()});
    if (header.body_bytes == 0) continue;
    const Buffer body = buffers_.take(header.body_bytes);
    await(channel_.recv(body, channel_.servers[pending.server], kResultTag), pending.server);
    reply.body.assign(body.bytes().begin(), body.bytes().end());
  }
  for (const Reply& reply : replies) {
    if (reply.failure) reply.failure->raise();
  }
  return replies;
}

Reply Client::request_one(size_t server, const Request& request, Bytes arguments) {
  const Loop::Waiter waiter(channel_.loop());
  make_room(/*size_bytes=*/0);
  return std::move(await_replies({begin_request(server, request, arguments)}).front());
}

std::vector<Reply> Client::request_all(const Request& request, Bytes arguments) {
  const Loop::Waiter waiter(channel_.loop());
  make_room(/*size_bytes=*/0);
  std::vector<PendingReply> pending;
  pending.reserve(servers());
  for (size_t i = 0; i < servers(); ++i) pending.push_back(begin_request(i, request, arguments));
  const bool needs_others = request.command == Command::begin_joint;
  return await_replies(pending, needs_others ? Limit::after_servers : Limit::usual);
}

uint64_t Client::request_sum(const Request& request, Bytes arguments) {
  uint64_t sum = 0;
  for (const Reply& reply : request_all(request, arguments)) sum += reply.value;
  return sum;
}

std::shared_ptr<TableState> Client::declare(const std::string& name, const TableSpec& spec) {
  const Request request{.command = Command::declare, .table = hash_text(name)};
  Writer arguments;
  arguments.put_text(name).put(spec);
  // Ask the first server alone, so that of two conflicting declarations all servers keep the same
  // one.
  request_one(/*server=*/0, request, arguments.bytes());
  if (servers() > 1) request_all(request, arguments.bytes());
  return std::make_shared<TableState>(name, request.table, spec, spec.lr);
}

void Client::set_lr(TableState& table, double lr) {
  table.spec.check_lr(table.name, lr);
  make_room(/*size_bytes=*/0);
  const auto bits = std::bit_cast<uint64_t>(lr);
  const Request request{.command = Command::set_lr, .table = table.id, .value = bits};
  for (size_t server = 0; server < servers(); ++server) send_request(server, request);
  table.lr = lr;
}

void Client::step() {
  const TraceSpan span(channel_.trace(), "ps", "step");
  const Loop::Waiter waiter(channel_.loop());
  make_room(/*size_bytes=*/0);
  exchanging_ = true;
  std::vector<PendingReply>& pending = open_steps_.emplace_back();
  for (size_t i = 0; i < servers(); ++i) pending.push_back(begin_request(i, {Command::step}));
  ++steps_;
  // Wait until at most window_ steps are unacknowledged, and also take the replies that have
  // already come.
  const auto ended = [](const PendingReply& reply) { return reply.transfer.ended(); };
  while (!open_steps_.empty() &&
         (open_steps_.size() > window_ || std::ranges::all_of(open_steps_.front(), ended))) {
    const std::vector<PendingReply> oldest = std::move(open_steps_.front());
    open_steps_.pop_front();
    await_replies(oldest, Limit::after_servers);
  }
}

void Client::close() {
  std::vector<PendingReply> pending;
  for (const std::vector<PendingReply>& step : std::exchange(open_steps_, {})) {
    pending.insert(pending.end(), step.begin(), step.end());
  }
  for (size_t i = 0; i < servers(); ++i) pending.push_back(begin_request(i, {Command::close}));
  await_replies(pending);
}

uint64_t Client::run_jointly(const std::string& description,
                             const std::function<uint64_t()>& lead) {
  const bool leads =
      request_all({Command::begin_joint}, Writer().put_text(description).bytes()).front().value !=
      0;
  if (!leads) {
    std::vector<PendingReply> outcomes;
    outcomes.reserve(servers());
    for (size_t server = 0; server < servers(); ++server) outcomes.push_back(expect_reply(server));
    // No timeout here: the leader times out a silent server, and the servers a silent leader.
    return await_replies(outcomes, Limit::none).front().value;
  }
  const auto share_failure = [&](const Failure& failure) {
    try {
      request_all({Command::end_joint}, bytes_of(ReplyHeader::of(/*value=*/0, failure)));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): this worker throws the original.
    }
  };
  uint64_t value = 0;
  try {
    value = lead();
  } catch (const std::bad_alloc&) {
    throw;  // as_call() fails the job.
  } catch (const std::exception& error) {
    share_failure(Failure::from(error));
    throw;
  } catch (...) {
    share_failure({Failure::Kind::cancelled, description + " was interrupted on the first worker"});
    throw;
  }
  request_all({Command::end_joint}, bytes_of(ReplyHeader::of(value)));
  return value;
}

}  // namespace plait::ps
