#pragma once

#include <utility>

#include "base/failure.h"
#include "rendezvous/rendezvous.h"
#include "transport/shm/unix_socket.h"

namespace plait {

// For ranks on rank 0's host: rank 0 sends its BootstrapInfo to each process of the same user that
// connects to an abstract Unix socket, whose name all ranks know. After publish(), the loop's
// thread accepts the connections, and the event loop's lock guards the listener.
class UnixSocketRendezvous final : public Rendezvous {
 public:
  UnixSocketRendezvous(BootstrapWaiter& waiter, std::string name)
      : waiter_(waiter), name_(std::move(name)) {}
  ~UnixSocketRendezvous() override {
    const Loop::Lock lock(waiter_.loop());
    waiter_.poller().unwatch(listener_);
  }

  void publish(const std::string& info) override {
    listener_ = listen_unix(name_);
    if (!listener_) throw MismatchError("cannot start the job: it has another rank 0 already");
    const auto answer_all = [this, info] {
      while (Fd socket = accept_unix(listener_)) send_info({std::move(socket)}, info);
    };
    waiter_.loop().locked([&] { waiter_.poller().watch_listener(listener_, answer_all); });
  }

  std::optional<std::string> try_fetch(std::string& detail) override {
    Fd socket;
    try {
      socket = connect_unix(name_);
    } catch (const Error& error) {
      detail = Failure::from(error).text;
      return std::nullopt;
    }
    detail = "Unix socket @" + name_ + " does not answer";
    return receive_info(waiter_, {std::move(socket)}, detail);
  }

 private:
  BootstrapWaiter& waiter_;
  const std::string name_;
  Fd listener_;
};

}  // namespace plait
