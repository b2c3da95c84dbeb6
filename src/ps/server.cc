#include "ps/server.h"

#include <algorithm>
#include <bit>
#include <memory>
#include <utility>

#include "base/text.h"
#include "ps/loans.h"

namespace plait::ps {
namespace {

// How many pieces may be under way to or from one worker.
constexpr size_t kWindow = 3;
// A request waits for at most so much of the last step's work.
constexpr size_t kIdlePortionBytes = 512 << 10;
constexpr size_t kServerIdleBytes = 16 << 20;

}  // namespace

Server::Server(const Link& link, const Workshop& workshop, Mode mode,
               std::optional<uint64_t> staleness)
    : link_(link),
      workshop_(workshop),
      mode_(mode),
      staleness_(staleness),
      buffers_(kServerIdleBytes),
      store_(workshop),
      sessions_(link.workers.size()) {
  for (size_t worker = 0; worker < sessions_.size(); ++worker) {
    sessions_[worker].peer = link.workers[worker];
    end_request(sessions_[worker]);
  }
}

bool Server::run(bool until_barrier) {
  barrier_ended_ = false;
  try {
    const std::unique_ptr<Server, void (*)(Server*)> until_return(
        this, [](Server* server) { server->end_waits(); });
    serve(until_barrier);
  } catch (const Error&) {
    // A worker that gives up takes back its memory, which may be what this error came from.
    {
      const Loop::Access take_in_what_came(link_.loop());
    }
    link_.throw_if_failed();
    link_.give_up();
    throw;
  } catch (...) {
    link_.give_up();
    throw;
  }
  return until_barrier && barrier_ended_;
}

void Server::serve(bool until_barrier) {
  const auto any_ready = [&] {
    return std::ranges::any_of(sessions_, [&](const Session& each) { return can_advance(each); });
  };
  const auto finished = [&] {
    return (until_barrier && barrier_ended_) ||
           std::ranges::all_of(sessions_, [](const Session& session) {
             return session.phase == Phase::closed && session.outgoing.empty();
           });
  };
  // For all of the run, so that the loop's own thread does not compete for the core.
  Loop::Waiter waiter(link_.loop());
  Time next_tick = link_.loop().now() + kTick;
  while (!finished()) {
    if (!behind_.empty() && !any_ready()) {
      catch_up(kIdlePortionBytes);
      const Loop::Access take_in_what_came(link_.loop());
    }
    if (!behind_.empty() || link_.wait(waiter, any_ready, next_tick)) {
      silence_.reset();
      for (Session& session : sessions_) advance(session);
    }
    if (const Time now = link_.loop().now(); now >= next_tick) {
      if (caller_.load() == Caller::is_gone) return;
      next_tick = now + kTick;
      check_waits();
      link_.check_interrupt();
    }
  }
}

bool Server::can_advance(const Session& session) const {
  if (!session.outgoing.empty() && session.outgoing.front().ended()) return true;
  if (session.phase == Phase::pulling) return session.outgoing.size() < kWindow;
  if (session.phase == Phase::pushing_lent) return true;
  if (session.phase == Phase::closing) return session.outgoing.empty();
  return !session.incoming.empty() && session.incoming.front().transfer.ended();
}

void Server::advance(Session& session) {
  while (!session.outgoing.empty() && session.outgoing.front().succeeded()) {
    session.outgoing.pop_front();
  }
  if (session.phase == Phase::pulling) {
    if (session.outgoing.size() < kWindow) send_rows(session);
    return;
  }
  if (session.phase == Phase::pushing_lent) {
    return on_piece(session, session.cut.of_push(*session.lent, session.pieces_done));
  }
  if (session.phase == Phase::closing && session.outgoing.empty()) return end_session(session);
  if (session.incoming.empty() || !session.incoming.front().transfer.succeeded()) return;
  session.arguments = std::move(session.incoming.front().buffer);
  session.incoming.pop_front();
  if (session.phase == Phase::awaiting_request) return on_request(session);
  if (session.phase == Phase::awaiting_arguments) return on_arguments(session);
  on_piece(session, std::move(session.arguments));
}

void Server::expect(Session& session, size_t size_bytes, Tag tag) {
  const Buffer buffer = buffers_.take(size_bytes);
  session.incoming.push_back({buffer, link_.recv(buffer, session.peer, tag)});
}

void Server::end_request(Session& session) {
  session.phase = Phase::awaiting_request;
  session.arguments = {};
  session.lent.reset();
  session.pieces_done = 0;
  session.refused = 0;
  expect(session, sizeof(Request), kRequestTag);
}

// The worker leaves on this reply, so no piece of a dropped prefetch may be left to send.
void Server::end_session(Session& session) {
  answer_steps(session, session.steps);
  reply(session, Reply::of(0, session.unreported));
  session.phase = Phase::closed;
  session.gradients.clear();
  session.rates.clear();
  settle();
}

void Server::reply(Session& session, const Reply& reply, Tag tag) {
  session.outgoing.push_back(link_.send(buffers_.copy(bytes_of(reply)), session.peer, tag));
}

void Server::on_request(Session& session) {
  session.request = *std::exchange(session.arguments, {}).as<Request>();
  if (session.request.argument_bytes == 0) return on_arguments(session);
  session.phase = Phase::awaiting_arguments;
  expect(session, session.request.argument_bytes, kArgumentTag);
}

void Server::on_arguments(Session& session) {
  const Request& request = session.request;
  const Bytes arguments = session.arguments.bytes();
  if (&session == leader_) workers_wait_.reset();  // Its followers wait for as long as it works.
  // Nothing else copes with rows that are behind. A worker that closes takes its memory with it.
  if (request.command != Command::pull && request.command != Command::push &&
      request.command != Command::step && request.command != Command::set_lr) {
    catch_up_fully();
  }
  switch (request.command) {
    case Command::pull:
      return begin_pull(session);
    case Command::push:
    case Command::assign:
      return begin_push(session);
    case Command::set_lr:
      if (mode_ == Mode::sync) {
        session.rates[request.table] = std::bit_cast<double>(request.value);
      } else {
        store_.shard(request.table).set_lr(std::bit_cast<double>(request.value));
      }
      break;
    case Command::step:
      ++session.steps;
      settle();
      break;
    case Command::close:
      session.phase = Phase::closing;
      return;
    case Command::meet:
      session.call = Reader(arguments).get_text();
      settle();
      break;
    case Command::part:
      Reader::require(&session == leader_);
      part(Reader(arguments).get<Reply>());
      break;
    default: {
      const Answer answer = store_.answer(request, arguments);
      Reply head = Reply::of(answer.value, answer.failure);
      head.body_bytes = answer.body.size();
      reply(session, head);
      if (answer.body.empty()) break;
      session.outgoing.push_back(link_.send(buffers_.copy(answer.body), session.peer, kResultTag));
    }
  }
  end_request(session);
}

// If a worker that lent memory has ended, the wait for its next request fails the job by name.
void Server::begin_pull(Session& session) {
  const Request& request = session.request;
  Reader::require(request.count != 0 &&
                  session.arguments.size_bytes() == request.count * sizeof(Key));
  session.shard = &store_.shard(request.table);
  session.cut = Cut(request.count, session.shard->spec().shape.dim);
  session.shard->catch_up_for({session.arguments.as<const Key>(), request.count});
  if (request.place) {
    session.lent = link_.map(session.peer, request.place, session.cut.pull_bytes());
    if (!session.lent) return end_request(session);
  }
  session.phase = Phase::pulling;
  send_rows(session);
}

void Server::send_rows(Session& session) {
  Shard& shard = *session.shard;
  const size_t piece = session.pieces_done++;
  const std::span keys(session.arguments.as<const Key>() + session.cut.first(piece),
                       session.cut.count(piece));
  const Buffer rows = session.lent
                          ? session.cut.of_pull(*session.lent, piece)
                          : buffers_.take(keys.size() * shard.spec().shape.dim * sizeof(float));
  {
    const TraceSpan span(link_.trace(), "ps", "serve pull");
    session.refused +=
        shard.pull(keys, rows.as<float>(), session.request.create != 0, store_.clock);
  }
  session.outgoing.push_back(link_.send(session.lent ? Buffer() : rows, session.peer, kResultTag));
  if (session.pieces_done < session.cut.pieces()) return;
  reply(session, Reply::of(0, shard.refusal(session.refused, "stored")));
  end_request(session);
}

void Server::begin_push(Session& session) {
  const Request& request = session.request;
  Shard& shard = *(session.shard = &store_.shard(request.table));
  const size_t dim = shard.spec().shape.dim;
  if (request.command == Command::push && mode_ == Mode::sync) {
    session.gradients.try_emplace(request.table, dim, workshop_.kernels, buffers_)
        .first->second.begin_push();
  } else if (request.command == Command::push) {
    session.update = shard.begin_update(1);
  }
  if (request.count == 0) return end_request(session);
  session.cut = Cut(request.count, dim);
  if (request.place) {
    session.phase = Phase::pushing_lent;
    session.lent = borrow_push(link_, session.peer, request.place, session.cut.push_bytes());
    if (!session.lent) end_request(session);
    return;
  }
  session.phase = Phase::pushing;
  for (size_t piece = 0; piece < std::min(kWindow, session.cut.pieces()); ++piece) {
    expect(session, session.cut.piece_bytes(piece), kArgumentTag);
  }
}

void Server::on_piece(Session& session, Buffer memory) {
  Shard& shard = *session.shard;
  const size_t number = session.pieces_done++;
  {
    const TraceSpan span(link_.trace(), "ps", "serve push");
    Piece piece(std::move(memory), session.cut.count(number));
    if (session.request.command == Command::assign) {
      session.refused += shard.assign(piece.keys, piece.values, store_.clock);
    } else if (mode_ == Mode::sync) {
      session.gradients.at(session.request.table).add(std::move(piece));
    } else {
      session.refused += shard.push(piece.keys, piece.values, session.update, store_.clock);
    }
  }
  if (!session.lent && number + kWindow < session.cut.pieces()) {
    expect(session, session.cut.piece_bytes(number + kWindow), kArgumentTag);
  }
  if (session.pieces_done < session.cut.pieces()) return;
  if (session.request.command == Command::assign) {
    reply(session, Reply::of(0, shard.refusal(session.refused, "imported")));
  } else if (!session.unreported) {
    session.unreported = shard.refusal(session.refused, "trained");
  }
  end_request(session);
}

}  // namespace plait::ps
