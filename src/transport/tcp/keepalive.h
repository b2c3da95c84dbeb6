#pragma once

#include "base/clock.h"
#include "base/fd.h"

// Socket options and checks that tell whether the host at the other end of a TCP connection is
// still there. They rely on the two kernels, which answer even for a process that is stopped or
// busy. The functions keep no state. A DeliveryCheck belongs to one connection, and its caller
// holds the event loop's lock.

namespace plait {

// Turns off Nagle's delay, and makes an idle connection fail within `host_timeout` of the last
// packet from the other host.
void prepare_socket(const Fd& socket, Seconds host_timeout);

// The silence after which a host counts as unreachable, so that all ranks know within
// `host_timeout`.
Seconds silence_limit(Seconds host_timeout);

// The time since the other host last sent anything on this connection.
Duration silence(const Fd& socket);

// As the kernel has measured it in the last minutes. Zero if it has not.
Duration shortest_round_trip(const Fd& socket);

// Whether the host has left retransmissions or probes unanswered for the silence limit. This covers
// the time when data is in flight, during which the kernel sends no keepalives. TCP_USER_TIMEOUT
// will not do: it also ends a connection whose reader is merely slow.
bool host_is_silent(const Fd& socket, Seconds host_timeout);

// Detects that data does not get through although the other host answers, as on a path that loses
// large packets.
class DeliveryCheck {
 public:
  // Whether the same data has been retransmitted for the silence limit. Call it periodically.
  bool is_stuck(const Fd& socket, Time now, Seconds host_timeout);

 private:
  unsigned retransmits_ = 0;
  Time last_progress_ = kNever;
};

// Makes an idle connection send a keepalive within a second. A firewall that has dropped the
// connection may answer it with a reset.
void probe_soon(const Fd& socket);

// Makes closing the socket send a reset, since a peer takes an orderly close for the end of this
// process.
void reset_on_close(const Fd& socket, bool on = true);

// How often to call host_is_silent(), so that a silent host is found within `host_timeout`.
Duration silence_check_period(Seconds host_timeout);

// Whether the other host has acknowledged all that was written.
bool all_acknowledged(const Fd& socket);

}  // namespace plait
