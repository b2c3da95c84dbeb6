#pragma once

#include <atomic>
#include <functional>

#include "base/blocking_wait.h"
#include "ps/client/client.h"
#include "ps/job_channel.h"

namespace plait::ps {

// Runs a Client's coroutines on the user's thread, and blocks that thread while they wait: with the
// job's timeout, warnings, `plait status` and Ctrl-C. Callers hold the job's call lock (in
// JobCore), which guards it.
class BlockingClient {
 public:
  // Borrows its arguments.
  BlockingClient(JobChannel& channel, const RowKernels& kernels,
                 const std::atomic<Seconds>& timeout);

  Client& client() { return client_; }
  const Client& client() const { return client_; }

  // Runs the coroutine that `start(client)` gives, and returns its result. `call` names the user's
  // call in errors and warnings. A timeout or an interrupt fails the job. So does a lack of memory
  // in the middle of an exchange.
  template <typename Start>
  auto run(const char* call, Start&& start) {
    auto task = start(client_);
    const auto resume = [&] {
      bool progressed = false;
      while (!task.done() && task.poll()) progressed = true;
      return task.done() ? State::done : progressed ? State::progressed : State::waiting;
    };
    try {
      drive(call, std::ref(resume));
      return task.result();
    } catch (const Error&) {
      channel_.throw_if_failed();  // That may name an earlier cause.
      throw;
    } catch (const std::bad_alloc&) {
      if (client_.requests().is_exchanging) channel_.give_up();
      throw;
    }
  }

 private:
  enum class State : uint8_t { waiting, progressed, done };

  void drive(const char* call, const std::function<State()>& resume);
  State await(Link& link, const std::function<State()>& resume);
  WaitReport report(const Link& link);

  JobChannel& channel_;
  const std::atomic<Seconds>& timeout_;
  Client client_;
};

}  // namespace plait::ps
