#pragma once

#include "base/clock.h"
#include "base/loop.h"
#include "base/poller.h"
#include "plait/error.h"
#include "transport/key.h"
#include "transport/transport.h"

namespace plait {

// The detail of Loss::never_connected for a peer that refuses the key.
inline constexpr const char* kOtherKey = "it has another job token or PLAIT_SECRET";

struct RemoteOptions {
  Key key;
  // A host that has answered nothing for this long is unreachable.
  Seconds host_timeout{30};
};

// A transport between hosts. Beyond what Transport says:
//
// - An address starts with the transport's name and a colon.
// - Either side may connect(), both at once too, and again without effect. Messages that are sent
//   meanwhile are queued, and has_room() says no.
// - A peer proves the key before anything else of it is parsed or delivered.
// - No message leaves before its receiver either is connected() to the sender or has called
//   connect() itself. So news of a death that came another way need only wait for on_lost() then.
// - Every connect() ends in connected() or on_lost(): `never_connected` if the process is not there
//   or refuses, `unreachable` if its host is silent. A process that is only stopped is waited for.
// - The receiver is called from poll() or the poller's handlers only, never from inside a call.
//   If it throws Error, the peer is dropped as `unreachable`. Messages are aligned to 8 bytes.
// - Urgency is ignored: an idle rank reads everything. Poller::watch_polled() sees to that.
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
