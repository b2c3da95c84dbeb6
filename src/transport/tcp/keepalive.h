#pragma once

#include "base/clock.h"
#include "base/fd.h"

// The kernels judge whether a host is there. They answer for a process that is stopped or busy.

namespace plait {

// Turns off Nagle's delay, and makes an idle connection fail within `host_timeout` of the last sign
// of life.
void prepare_socket(const Fd& socket, Seconds host_timeout);

// The silence after which a host is given up, so that all ranks know within `host_timeout`.
Seconds silence_limit(Seconds host_timeout);

// The time since the other host last sent anything on this connection.
Duration silence(const Fd& socket);

// Keepalive rests while data is under way, and then this tells the same. TCP_USER_TIMEOUT will not
// do: it also ends a connection whose reader is merely slow.
bool host_is_silent(const Fd& socket, Seconds host_timeout);

// Tells when data does not get through although the other host answers, as on a path that loses
// large packets. One for each connection.
class DeliveryCheck {
 public:
  // Whether the same data has been sent again and again for the silence limit. Ask periodically.
  bool is_stuck(const Fd& socket, Time now, Seconds host_timeout);

 private:
  unsigned retransmits_ = 0;
  Time last_progress_ = kNever;
};

// Makes an idle connection send a probe within a second, which a firewall may answer.
void probe_soon(const Fd& socket);

// Makes closing the socket send a reset. A peer takes an orderly end for the end of this process.
void reset_on_close(const Fd& socket, bool on = true);

// How often to ask host_is_silent(), so that the verdict comes within `host_timeout`.
Duration silence_check_period(Seconds host_timeout);

// Whether the other host has acknowledged all that was written.
bool all_acknowledged(const Fd& socket);

}  // namespace plait
