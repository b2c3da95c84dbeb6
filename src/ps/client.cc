// Client's requests and replies. Its pulls and pushes are in batches.cc.

#include "ps/client.h"

#include <bit>
#include <utility>

#include "base/text.h"

namespace plait::ps {
namespace {

// Back-pressure: what a worker may have sent that the servers have not taken.
constexpr size_t kMaxSentBytes = 64 << 20;
constexpr size_t kMaxSentMessages = 1024;
constexpr size_t kMaxIdleBytes = 128 << 20;

// By how much Limit::after_servers is later.
constexpr Seconds kGrace{2};

}  // namespace

Client::Client(const Link& link, const RowKernels& kernels, Mode mode, uint64_t window)
    : link_(link),
      kernels_(kernels),
      mode_(mode),
      window_(window),
      buffers_(kMaxIdleBytes),
      lender_(link, buffers_) {}

void Client::await(const Transfer& transfer, size_t server, Limit limit) {
  exchanging_ = true;
  if (transfer.succeeded()) return;
  const Group& group = link_.group();
  Seconds timeout = limit == Limit::none ? Seconds::max() : group.timeout();
  if (limit == Limit::after_servers && link_.workers.size() > 1) timeout += kGrace;
  const auto report = [&] {
    WaitReport wait{.subject = "parameter server", .call = call_, .warns = limit != Limit::none};
    if (const Rank peer = link_.servers[server]; peer == group.rank()) {
      wait.detail = " for its own server";  // Which says whom it waits for in turn.
    } else {
      wait.missing = {group.members()[peer]};
      wait.role = concat("server ", server);
    }
    return wait;
  };
  link_.await(timeout, [&] { return transfer.ended(); }, std::ref(report));
  if (!transfer.succeeded()) link_.throw_if_failed();
}

// A server takes every message without waiting for anything of this or another worker, so waiting
// here cannot hold up a step.
void Client::make_room(size_t size_bytes) {
  while (!sent_.empty()) {
    const Sent& oldest = sent_.front();
    const bool full = sent_bytes_ + lender_.lent_bytes() + size_bytes > kMaxSentBytes ||
                      sent_.size() >= kMaxSentMessages;
    if (!full && !oldest.transfer.succeeded()) return;
    await(oldest.transfer, oldest.server);
    sent_bytes_ -= oldest.size_bytes;
    sent_.pop_front();
  }
}

void Client::send(size_t server, const Buffer& buffer, Tag tag) {
  exchanging_ = true;
  sent_.push_back({server, buffer.size_bytes(), link_.send(buffer, link_.servers[server], tag)});
  sent_bytes_ += buffer.size_bytes();
}

void Client::tell(size_t server, Request request, Bytes arguments) {
  request.argument_bytes = arguments.size();
  send(server, buffers_.copy(bytes_of(request)), kRequestTag);
  if (!arguments.empty()) send(server, buffers_.copy(arguments), kArgumentTag);
}

Awaited Client::expect_reply(size_t server, Tag tag) {
  exchanging_ = true;
  const Buffer buffer = buffers_.take(sizeof(Reply));
  return {server, buffer, link_.recv(buffer, link_.servers[server], tag)};
}

std::vector<Answer> Client::await_answers(const std::vector<Awaited>& replies, Limit limit) {
  std::vector<Answer> answers;
  answers.reserve(replies.size());
  for (const Awaited& awaited : replies) {
    await(awaited.transfer, awaited.server, limit);
    const Reply& reply = *awaited.buffer.as<Reply>();
    Answer& answer = answers.emplace_back(Answer{reply.value, {}, reply.failure()});
    if (reply.body_bytes == 0) continue;
    const Buffer body = buffers_.take(reply.body_bytes);
    await(link_.recv(body, link_.servers[awaited.server], kResultTag), awaited.server);
    answer.body.assign(body.bytes().begin(), body.bytes().end());
  }
  for (const Answer& answer : answers) {
    if (answer.failure) answer.failure->raise();
  }
  return answers;
}

std::vector<Answer> Client::ask_each(const std::vector<Question>& questions) {
  const Loop::Waiter waiter(link_.loop());
  make_room(0);
  std::vector<Awaited> replies;
  replies.reserve(questions.size());
  for (const Question& question : questions) {
    replies.push_back(expect_reply(question.server));
    tell(question.server, question.request, question.arguments);
  }
  const bool meets = !questions.empty() && questions[0].request.command == Command::meet;
  return await_answers(replies, meets ? Limit::after_servers : Limit::usual);
}

Answer Client::ask(size_t server, const Request& request, Bytes arguments) {
  return std::move(ask_each({{server, request, arguments}}).front());
}

std::vector<Answer> Client::ask_all(const Request& request, Bytes arguments) {
  std::vector<Question> questions;
  questions.reserve(servers());
  for (size_t server = 0; server < servers(); ++server) {
    questions.push_back({server, request, arguments});
  }
  return ask_each(questions);
}

uint64_t Client::ask_sum(const Request& request, Bytes arguments) {
  uint64_t sum = 0;
  for (const Answer& answer : ask_all(request, arguments)) sum += answer.value;
  return sum;
}

std::shared_ptr<TableState> Client::declare(const std::string& name, const Spec& spec) {
  const Request request{.command = Command::declare, .table = hash_text(name)};
  Writer arguments;
  arguments.put_text(name).put(spec);
  // The first server decides alone, so that all keep the same of two rival declarations.
  ask(0, request, arguments.bytes());
  if (servers() > 1) ask_all(request, arguments.bytes());
  auto table = std::make_shared<TableState>();
  table->name = name;
  table->id = request.table;
  table->spec = spec;
  table->lr = spec.lr;
  return table;
}

void Client::set_lr(TableState& table, double lr) {
  table.spec.check_lr(table.name, lr);
  make_room(0);
  for (size_t server = 0; server < servers(); ++server) {
    tell(server,
         {.command = Command::set_lr, .table = table.id, .value = std::bit_cast<uint64_t>(lr)});
  }
  table.lr = lr;
}

void Client::step() {
  const TraceSpan span(link_.trace(), "ps", "step");
  const Loop::Waiter waiter(link_.loop());
  make_room(0);
  exchanging_ = true;
  std::vector<Awaited>& replies = open_steps_.emplace_back();
  for (size_t server = 0; server < servers(); ++server) {
    replies.push_back(expect_reply(server, kStepTag));
    tell(server, {Command::step});
  }
  ++steps_;
  const auto ended = [](const Awaited& awaited) { return awaited.transfer.ended(); };
  while (!open_steps_.empty() &&
         (open_steps_.size() > window_ || std::ranges::all_of(open_steps_.front(), ended))) {
    const std::vector<Awaited> oldest = std::move(open_steps_.front());
    open_steps_.pop_front();
    await_answers(oldest, Limit::after_servers);
  }
}

void Client::close() {
  std::vector<Awaited> replies;
  for (const std::vector<Awaited>& step : std::exchange(open_steps_, {})) {
    replies.insert(replies.end(), step.begin(), step.end());
  }
  for (size_t server = 0; server < servers(); ++server) {
    replies.push_back(expect_reply(server));
    tell(server, {Command::close});
  }
  await_answers(replies);
}

uint64_t Client::meet(const std::string& call, const std::function<uint64_t()>& lead) {
  const bool leads = ask_all({Command::meet}, Writer().put_text(call).bytes()).front().value != 0;
  if (!leads) {
    std::vector<Awaited> replies;
    replies.reserve(servers());
    for (size_t server = 0; server < servers(); ++server) replies.push_back(expect_reply(server));
    // However long it takes: the leader watches the servers, and they watch the leader.
    return await_answers(replies, Limit::none).front().value;
  }
  const auto part = [&](const Reply& outcome) { ask_all({Command::part}, bytes_of(outcome)); };
  const auto pass_on = [&](const Failure& failure) {
    try {
      part(Reply::of(0, failure));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): this worker throws the original.
    }
  };
  uint64_t value = 0;
  try {
    value = lead();
  } catch (const std::bad_alloc&) {
    throw;  // It ends the job.
  } catch (const std::exception& error) {
    pass_on(Failure::from(error));
    throw;
  } catch (...) {
    pass_on({Failure::Kind::cancelled, call + " was interrupted on the first worker"});
    throw;
  }
  part(Reply::of(value));
  return value;
}

}  // namespace plait::ps
