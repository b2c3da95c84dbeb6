#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/wire.h"
#include "transport/transport.h"
#include "transport/ucx/library.h"

namespace plait::ucx {

// Wraps a UCP worker that sends and receives active messages, which may overtake one another. One
// thread at a time may use it; UcxTransport does so under the event loop's lock.
class Worker {
 public:
  // A UCP endpoint to one peer. It must not move while it is open.
  struct Endpoint {
    ucp_ep_h handle = nullptr;
    ucs_status_t failure = UCS_OK;
    size_t pending_bytes = 0;  // Of the sends that UCX has not completed.
  };

  // Runs inside progress(), and must not throw. `packet` is valid during the call only. `sender` is
  // for reply(), and null unless the packet was sent with `wants_reply`.
  using OnPacket = std::function<void(Bytes packet, ucp_ep_h sender)>;

  // Throws Error if UCX cannot be loaded or started.
  Worker(OnPacket on_packet, Seconds host_timeout);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  // All endpoints must have been closed.
  ~Worker();

  // Whether UCX can use an RDMA device. Throws Error if UCX cannot start.
  static bool sees_rdma();

  const std::vector<std::byte>& address() const { return address_; }
  // After arm() has returned true, fd() becomes readable when progress() has work. After false,
  // call progress() instead of sleeping.
  int fd() const { return fd_; }
  bool arm() { return ucx_.ucp_worker_arm(worker_.get()) == UCS_OK; }
  // Returns whether anything happened.
  bool progress() { return ucx_.ucp_worker_progress(worker_.get()) != 0; }

  // If open() or send() fails, now or later, it sets the endpoint's `failure`. send() copies
  // `header` and `body` into one packet.
  void open(Endpoint& endpoint, Bytes address);
  void send(Endpoint& to, Bytes header, ByteSpans body, bool wants_reply = false);
  // Whether any endpoint has failed since the last call.
  bool take_failures() { return std::exchange(failures_, false); }
  const char* describe(ucs_status_t status) const { return ucx_.ucs_status_string(status); }

  // Answers a `sender` that OnPacket was given. A failure is ignored.
  void reply(ucp_ep_h to, Bytes packet) {
    post(to, /*endpoint=*/nullptr, packet, /*body=*/{}, /*flags=*/0);
  }
  // Drops whatever has not been sent, and clears the endpoint's `failure`.
  void close(Endpoint& endpoint);
  // Whether UCX has completed all sends.
  bool idle() const { return sends_.empty(); }

 private:
  // Owns a copy of a packet until UCX has completed its send.
  struct SendRequest {
    Worker* worker;
    Endpoint* endpoint;  // Null for a reply, and once the endpoint is closed.
    std::vector<std::byte> bytes;
    std::list<SendRequest>::iterator self;
  };

  void post(ucp_ep_h to, Endpoint* endpoint, Bytes header, ByteSpans body, uint32_t flags);
  void finish_send(SendRequest& send, ucs_status_t status);
  void fail(Endpoint& endpoint, ucs_status_t status);

  const Library& ucx_ = Library::get();
  const OnPacket on_packet_;
  std::list<SendRequest> sends_;
  std::list<SendRequest> spare_sends_;  // Kept so that their buffers are reused.
  std::vector<Endpoint*> endpoints_;
  bool failures_ = false;
  int closing_ = 0;  // Endpoints whose close UCX has not completed.
  std::unique_ptr<ucp_context, void (*)(ucp_context_h)> context_;
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_;
  std::vector<std::byte> address_;
  int fd_ = -1;
};

}  // namespace plait::ucx
