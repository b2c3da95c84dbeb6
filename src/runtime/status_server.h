#pragma once

#include <deque>
#include <memory>

#include "base/poller.h"
#include "runtime/status_relay.h"
#include "runtime/status_responder.h"

namespace plait {

// Talks to `plait status`. Whoever connects to its abstract Unix socket, as the same user, gets
// this rank's report as one packet of JSON, and may then put questions to this rank or to others;
// see docs/formats.md. The loop's thread serves it, so it works while the user's threads are stuck.
// The event loop's lock guards it, and whoever constructs or destroys it holds that lock.
class StatusServer {
 public:
  // All references and pointers are borrowed. `roster` and `relay` are null for a rank that is
  // still starting. Such ranks count as one job if they have the same parent and a `size` above 1.
  StatusServer(Poller& poller, StatusResponder& responder, ProcessId rank, int size,
               const Roster* roster = nullptr, StatusRelay* relay = nullptr);
  StatusServer(const StatusServer&) = delete;
  StatusServer& operator=(const StatusServer&) = delete;
  ~StatusServer();

 private:
  class Client;

  void accept_clients();
  void on_readable(const std::shared_ptr<Client>& client);
  void on_request(const std::shared_ptr<Client>& client, Bytes request);
  void drop(const std::shared_ptr<Client>& client);

  Poller& poller_;
  StatusResponder& responder_;
  const ProcessId rank_;
  const Roster* const roster_;
  StatusRelay* const relay_;
  Fd listener_;
  std::deque<std::shared_ptr<Client>> clients_;  // Oldest first.
};

// Whether that process of this host is stopped by a signal or a debugger, as /proc has it.
bool is_stopped(const Process& process);

}  // namespace plait
