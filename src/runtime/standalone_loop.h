#pragma once

#include <optional>

#include "base/loop.h"
#include "base/poller.h"
#include "runtime/status_responder.h"
#include "runtime/status_server.h"

namespace plait {

// An event loop for a process that waits before it has a Runtime. It gives those waits their
// deadlines, their warnings and `plait status`. One thread owns it, and calls these methods without
// the loop's lock.
class StandaloneLoop {
 public:
  StandaloneLoop() = default;
  StandaloneLoop(const StandaloneLoop&) = delete;
  StandaloneLoop& operator=(const StandaloneLoop&) = delete;
  ~StandaloneLoop() {
    poller_.stop();
    responder_.stop();
    stop_status();
  }

  Loop& loop() { return loop_; }
  Poller& poller() { return poller_; }

  // Starts the loop's thread. Call it once.
  void start() { poller_.start(loop_); }
  bool serves_status() const { return status_.has_value(); }
  // Needs the loop's thread.
  void serve_status(Rank rank, int size) {
    loop_.locked([&] { status_.emplace(poller_, responder_, rank, size); });
  }
  void stop_status() noexcept {
    loop_.locked_noexcept([&] { status_.reset(); });
  }

 private:
  SystemClock clock_;
  Doorbell doorbell_;
  Poller poller_;
  Loop loop_{clock_, doorbell_, [this] { poller_.wake(); }};
  StatusResponder responder_{loop_};
  std::optional<StatusServer> status_;
};

}  // namespace plait
