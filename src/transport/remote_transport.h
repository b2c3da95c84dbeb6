#pragma once

#include "base/clock.h"
#include "base/loop.h"
#include "base/poller.h"
#include "plait/error.h"
#include "transport/job_key.h"
#include "transport/transport.h"

namespace plait {

// The `detail` of on_lost() for DisconnectCause::never_connected, if the peer has another JobKey.
inline constexpr const char* kWrongKeyDetail = "it has another job token or PLAIT_SECRET";

// The `detail` of on_lost() for DisconnectCause::reset.
inline constexpr const char* kResetDetail = "the connection was reset";

struct RemoteOptions {
  JobKey key;
  // A host that has answered nothing for this long is unreachable.
  Seconds host_timeout{30};
  // PLAIT_TLS. Only TCP can; a TCP connection uses TLS if either end wants it.
  bool wants_tls = false;
};

// The interface of a transport between hosts (TCP or UCX), which has no shared memory. Callers hold
// the event loop's lock. It promises more than Transport does:
//
// - An address starts with the transport's name and a colon.
// - Either side may connect(), also both at once. A second call has no effect. Messages that are
//   sent meanwhile are queued, and has_room() is false.
// - A peer proves that it has the JobKey before anything else from it is parsed or delivered.
// - No message leaves before its receiver is connected() to the sender or has itself called
//   connect(). So a receiver that learns of the sender's death in another way has to wait for
//   on_lost() only in those two cases.
// - Every connect() ends in connected() or on_lost(): `never_connected` if the process is not there
//   or refuses, `unreachable` if its host is silent. A stopped process is waited for.
// - The Receiver is called only from poll() or the poller's handlers, never from inside a method of
//   this interface. If on_message() throws Error, the peer is dropped as `unreachable`.
// - Messages are aligned to 8 bytes.
// - Urgency is ignored: even an idle rank reads everything, since arriving data wakes the loop's
//   thread (Poller::watch_polled()).
class RemoteTransport : public Transport {
 public:
  std::unique_ptr<Window> create_window(uint64_t /*key*/, std::span<const PeerId> /*others*/,
                                        size_t /*size_bytes*/) final {
    throw Error("hosts share no memory");
  }
  std::unique_ptr<Window> claim_window(uint64_t /*key*/, PeerId /*creator*/,
                                       std::span<const PeerId> /*others*/,
                                       size_t /*size_bytes*/) final {
    throw Error("hosts share no memory");
  }
  void decline_window(uint64_t /*key*/) final {}
};

}  // namespace plait
