// Detects a silent host through the kernel's TCP keepalives and its counters in TCP_INFO. The only
// state is that of each DeliveryCheck, whose caller holds the event loop's lock.

#include "transport/tcp/keepalive.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <utility>

namespace plait {
namespace {

constexpr int kMaxKeepaliveSeconds = 32767;
constexpr int kMaxKeepaliveProbes = 127;
constexpr int kRetransmitLimitOption = 44;  // TCP_RTO_MAX_MS, from Linux 6.15 on.

tcp_info info_of(const Fd& socket) {
  tcp_info info{};
  socklen_t size_bytes = sizeof(info);
  ::getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &size_bytes);
  return info;
}

}  // namespace

// The remaining fifth allows for late timers, and for telling the other ranks.
Seconds silence_limit(Seconds host_timeout) { return host_timeout * 0.8; }

Duration silence(const Fd& socket) {
  const tcp_info info = info_of(socket);
  return std::chrono::milliseconds(std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv));
}

Duration shortest_round_trip(const Fd& socket) {
  // The C library's tcp_info ends before tcpi_min_rtt, which is this word of the kernel's.
  constexpr size_t kMinRttWord = 37;
  std::array<uint32_t, kMinRttWord + 1> words{};
  socklen_t size_bytes = sizeof(words);
  ::getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, words.data(), &size_bytes);
  return std::chrono::microseconds(words.back() == UINT32_MAX ? 0 : words.back());
}

void prepare_socket(const Fd& socket, Seconds host_timeout) {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  const double silent = silence_limit(host_timeout).count();
  if (silent > kMaxKeepaliveSeconds) return;
  const int interval = std::max(static_cast<int>(silent / 12), 1);
  const int idle = std::max(static_cast<int>(silent / 4), 1);
  const int probes = (static_cast<int>(silent) - idle) / interval;
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, idle);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, interval);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, std::clamp(probes, 1, kMaxKeepaliveProbes));
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  // Without this, the probes of a full receive window back off to one in two minutes.
  set_option(socket, IPPROTO_TCP, kRetransmitLimitOption, std::min(idle, 120) * 1000);
}

bool host_is_silent(const Fd& socket, Seconds host_timeout) {
  const tcp_info info = info_of(socket);
  const bool unanswered = info.tcpi_retransmits >= 2 || info.tcpi_probes >= 2;
  return unanswered && silence(socket) >= silence_limit(host_timeout);
}

// The kernel resets tcpi_retransmits whenever new data is acknowledged. The probes of a full
// receive window do not count in it, so a slow reader does not look stuck.
bool DeliveryCheck::is_stuck(const Fd& socket, Time now, Seconds host_timeout) {
  const unsigned before = std::exchange(retransmits_, info_of(socket).tcpi_retransmits);
  if (before == 0 || retransmits_ < before) last_progress_ = now;
  return retransmits_ >= 3 && now - last_progress_ >= silence_limit(host_timeout);
}

void probe_soon(const Fd& socket) { set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 1); }

void reset_on_close(const Fd& socket, bool on) {
  const linger at_once{.l_onoff = on ? 1 : 0, .l_linger = 0};
  if (socket) ::setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once));
}

Duration silence_check_period(Seconds host_timeout) {
  return std::chrono::duration_cast<Duration>(std::min(host_timeout / 20, Seconds(60)));
}

bool all_acknowledged(const Fd& socket) {
  int size_bytes = 0;
  return ::ioctl(socket.get(), SIOCOUTQ, &size_bytes) != 0 || size_bytes == 0;
}

}  // namespace plait
