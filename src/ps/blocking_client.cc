// The waits of a worker's thread for the parameter servers. Callers hold the job's call lock (in
// JobCore), which guards the Client.

#include "ps/blocking_client.h"

#include <algorithm>

#include "base/text.h"

namespace plait::ps {
namespace {

// What Timeout::after_servers adds to the job's timeout.
constexpr Seconds kGrace{2};
// How often a waiting worker asks which replicas still answer, at most.
constexpr Seconds kLongestProbePeriod{1};

}  // namespace

BlockingClient::BlockingClient(JobChannel& channel, const RowKernels& kernels,
                               const std::atomic<Seconds>& timeout)
    : channel_(channel),
      timeout_(timeout),
      client_(channel.node().network(Role::worker), channel, channel.node().map(), kernels,
              channel.trace()) {}

void BlockingClient::drive(const char* call, const std::function<State()>& resume) {
  client_.requests().call = call;
  client_.requests().is_exchanging = false;
  for (State state = State::progressed; state != State::done;) {
    // Announce before sending that this thread will run the event loop until the replies are here.
    // They then need not wake the loop's own thread.
    const std::shared_ptr<Link> link = channel_.node().link();
    const Loop::Waiter waiter(link->loop());
    std::optional<Link::WakeOnMessage> wake_on_message;
    try {
      client_.poll();
      state = resume();
      while (state != State::done && link == channel_.node().link()) {
        if (!wake_on_message) wake_on_message.emplace(*link);
        state = await(*link, resume);
      }
    } catch (...) {
      channel_.give_up();  // The coroutine ends here, in the middle of its exchange.
      throw;
    }
  }
}

// Waits until the coroutine goes on, a server is lost, or the job moves to another Link. Each of
// those starts the timeout anew.
BlockingClient::State BlockingClient::await(Link& link, const std::function<State()>& resume) {
  Requests& requests = client_.requests();
  const auto [partition, kind] = client_.awaited();
  const Seconds usual = timeout_.load();
  Seconds timeout = kind == Client::Timeout::none ? Seconds::max() : usual;
  const size_t workers = requests.peers().map().workers.size();
  if (kind == Client::Timeout::after_servers && workers > 1) timeout += kGrace;
  BlockingWait wait(link.loop(), timeout);

  const Seconds probe_period = std::min(usual / 8, kLongestProbePeriod);
  const bool probes = requests.peers().policy().replicas > 1;
  Time next_probe = probes ? deadline_after(link.loop().now(), probe_period) : kNever;
  const auto probe_is_due = [&] { return probes && link.loop().now() >= next_probe; };
  const auto has_work = [&] { return channel_.has_news(Role::worker) || probe_is_due(); };
  const auto describe = [&] { return report(link); };
  const uint64_t failovers = requests.failovers();
  while (true) {
    if (const auto failure = wait.until(std::ref(has_work), std::ref(describe))) {
      channel_.fail_and_throw(*failure);
    }
    // Replies that came before a failure still count.
    client_.poll();
    if (const State state = resume(); state != State::waiting) return state;
    channel_.throw_if_failed();
    if (probe_is_due()) {
      // Half the timeout, so that other workers' steps do not time out on this one meanwhile.
      requests.probe(partition, link.loop().now(), usual / 2);
      next_probe = deadline_after(link.loop().now(), probe_period);
    }
    if (requests.failovers() != failovers || &link != channel_.node().link().get()) {
      return State::waiting;
    }
  }
}

WaitReport BlockingClient::report(const Link& link) {
  const Requests& requests = client_.requests();
  WaitReport wait{.subject = "parameter server",
                  .call = requests.call,
                  .warns = client_.awaited().timeout != Client::Timeout::none};
  const NodeId node = requests.suspect(client_.awaited().partition);
  if (node == channel_.node().self()) {
    wait.detail = " for its own server";  // That server reports whom it waits for.
  } else if (const std::optional<ProcessId> rank = link.rank_of(node)) {
    wait.missing = {*rank};
    wait.role = str_format("server {}", requests.peers().map().server_index(node).value_or(0));
  }
  return wait;
}

}  // namespace plait::ps
