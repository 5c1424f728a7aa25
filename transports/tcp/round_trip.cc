#include "transports/tcp/round_trip.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cstddef>
#include <cstdint>

namespace neap::transports {

std::chrono::microseconds LeastRoundTrip(int socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  const bool known = getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
                     size > offsetof(tcp_info, tcpi_min_rtt);
  return std::chrono::microseconds(known ? info.tcpi_min_rtt : UINT32_MAX);
}

size_t BytesSentIn(int socket, std::chrono::microseconds time) {
  tcp_info info{};
  socklen_t size = sizeof info;
  if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) != 0 || info.tcpi_rtt == 0)
    return SIZE_MAX;
  return size_t{info.tcpi_snd_cwnd} * info.tcpi_snd_mss * time.count() / info.tcpi_rtt;
}

}  // namespace neap::transports
