#pragma once

#include <functional>
#include <utility>

#include "rendezvous/rendezvous.h"

namespace plait {

// Carries rank 0's BootstrapInfo through a broadcast function of the user's program. Every rank
// calls the function once, and it must return the text that rank 0 passed. Only the thread that
// starts the job uses this object.
class BroadcastRendezvous final : public Rendezvous {
 public:
  BroadcastRendezvous(BootstrapWaiter& waiter,
                      std::function<std::string(const std::string&)> broadcast)
      : waiter_(waiter), broadcast_(std::move(broadcast)) {}

  void publish(const std::string& info) override {
    if (const std::string answer = exchange(info); answer != info) refuse(answer);
  }
  std::optional<std::string> try_fetch(std::string& /*detail*/) override {
    std::string answer = exchange(kPlaceholder);
    if (!BootstrapInfo::parse(answer)) refuse(answer);
    return answer;
  }

 private:
  // What the ranks other than 0 pass to the function.
  static constexpr const char* kPlaceholder = "plait: not rank 0";

  [[noreturn]] static void refuse(const std::string& answer) {
    throw ArgumentError(
        str_format("broadcast must return the text that rank 0 passed to it, not {}",
                   answer == kPlaceholder ? "this rank's own" : quote(shorten(answer, 100))));
  }

  std::string exchange(const std::string& text) const {
    return waiter_.call_program("the broadcast function", [&] { return broadcast_(text); });
  }

  BootstrapWaiter& waiter_;
  const std::function<std::string(const std::string&)> broadcast_;
};

}  // namespace plait
